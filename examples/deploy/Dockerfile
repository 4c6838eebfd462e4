# From the root of a clone: docker build -f examples/deploy/Dockerfile -t echomq-example .
FROM python:3.13-slim

# As process 1, tini passes signals on, even while Python starts, and reaps what tasks leave behind.
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY echomq /src/echomq
COPY lua /src/lua
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir "/src[uvloop,prometheus]"
ENV PATH=/opt/venv/bin:$PATH

# Your own code goes here.
WORKDIR /app
COPY examples/deploy/tasks.py /app/

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
HEALTHCHECK --interval=10s --start-period=60s --retries=6 \
    CMD ["sh", "-c", "find /tmp/health/live -newermt '-5 seconds' | grep -q ."]
ENTRYPOINT ["tini", "--", "echomq"]
CMD ["worker", "tasks:app", "--health-dir", "/tmp/health"]
