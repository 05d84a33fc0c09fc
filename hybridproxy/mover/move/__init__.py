"""Exporting rows to Iceberg, and advancing a watermark over them."""
