"""The only importer of PyIceberg and PyArrow. Importing the package itself loads neither."""
