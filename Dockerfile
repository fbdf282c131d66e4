FROM python:3.13-slim AS build
RUN pip install --no-cache-dir uv
WORKDIR /source
COPY pyproject.toml uv.lock README.md ./
COPY adapters adapters
COPY bridge bridge
COPY compat_tests compat_tests
RUN UV_PROJECT_ENVIRONMENT=/opt/erabridge uv sync --locked --no-dev --no-editable

FROM python:3.13-slim
COPY --from=build /opt/erabridge /opt/erabridge
RUN useradd --create-home erabridge
USER erabridge
ENV PATH=/opt/erabridge/bin:$PATH
EXPOSE 8000
ENTRYPOINT ["erabridge"]
