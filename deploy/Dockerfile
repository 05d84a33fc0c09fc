# From the repository's root: docker build -f deploy/Dockerfile -t hybridproxy .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY hybridproxy hybridproxy
# For the AWS Glue catalog: --build-arg EXTRAS=[glue]
ARG EXTRAS=""
RUN python -m venv /opt/hybridproxy && /opt/hybridproxy/bin/pip install --no-cache-dir ".${EXTRAS}"

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp hybridproxy
COPY --from=build /opt/hybridproxy /opt/hybridproxy
ENV PATH=/opt/hybridproxy/bin:$PATH HYBRIDPROXY_CONFIG=/etc/hybridproxy/hybrid.yaml
USER 10001:10001
EXPOSE 8124 9124 8125
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s CMD ["python", "-c", \
    "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8125/readyz', timeout=4)"]
ENTRYPOINT ["hybridproxy"]
CMD ["serve"]
