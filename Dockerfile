FROM python:3.12-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE cluster_tracker.py ./
COPY proto proto
COPY tracker tracker
COPY worker worker
RUN python -m venv /opt/tracker && /opt/tracker/bin/pip install --no-cache-dir ".[web,etcd,reflection]"

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home tracker
COPY --from=build /opt/tracker /opt/tracker
ENV PATH=/opt/tracker/bin:$PATH
USER 10001
WORKDIR /home/tracker
EXPOSE 29600
# It proves the tracker by the same token as any caller: TRACKER_TOKEN, or else this user's own.
HEALTHCHECK --interval=10s --timeout=10s CMD ["tracker", "doctor", "--address", "127.0.0.1"]
ENTRYPOINT ["tracker"]
CMD ["serve", "--world-size", "1"]
