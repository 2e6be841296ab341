# From the repository's root: docker build -f deploy/Dockerfile -t perdure .
FROM python:3.12-slim AS build
COPY LICENSE README.md pyproject.toml /source/
COPY perdure /source/perdure
RUN python -m venv /venv && /venv/bin/pip install --no-cache-dir "/source[all]"

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home perdure
COPY --from=build /venv /venv
ENV PATH=/venv/bin:$PATH PYTHONUNBUFFERED=1 PERDURE_LOG_FORMAT=json
WORKDIR /app
# Put your own agents here. The example needs no model key.
COPY examples/support /app
# By number, since Kubernetes cannot tell from a name that a user is not root.
USER 10001
ENTRYPOINT ["perdure"]
CMD ["worker", "app:agents"]
