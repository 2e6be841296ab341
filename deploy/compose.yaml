# The whole stack on one host. docs/operations.md says how to start it.
name: perdure

x-password: &password ${POSTGRES_PASSWORD:?Set it to a random string}

x-settings: &settings
  TEMPORAL_ADDRESS: temporal:7233
  PERDURE_STORE: postgresql://perdure@postgres/perdure
  PGPASSWORD: *password

x-perdure: &perdure
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped
  environment: *settings
  depends_on:
    migrate: {condition: service_completed_successfully}
    temporal-namespace: {condition: service_completed_successfully}

services:
  worker:
    <<: *perdure
    command: [worker, "app:agents", --drain-seconds=30, --health-port=9090, --health-host=0.0.0.0]
    environment:
      <<: *settings
      # These are passed on if your shell has them.
      PERDURE_MODEL:
      ANTHROPIC_API_KEY:
      GEMINI_API_KEY:
      OPENAI_API_KEY:
    scale: 2
    stop_grace_period: 45s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9090/readyz')"]
      interval: 10s
      start_period: 60s

  api:
    <<: *perdure
    command: [serve, --host=0.0.0.0, --port=8000]
    environment:
      <<: *settings
      PERDURE_API_KEYS: ${PERDURE_API_KEYS:?Set it to JSON that maps keys to their owners}
      PERDURE_TEMPORAL_UI: http://localhost:8233
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 60s

  migrate:
    <<: *perdure
    command: [migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:17
    command: [postgres, -c, max_connections=400]
    restart: unless-stopped
    environment:
      POSTGRES_USER: perdure
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that first fills the volume answers on its socket too.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=perdure]
      interval: 2s
      retries: 60

  temporal-schema:
    image: &tools temporalio/admin-tools:1.31.0
    environment:
      SQL_PASSWORD: *password
    entrypoint: [sh, -euc]
    command:
      - |
        prepare() {
          tool="temporal-sql-tool --plugin postgres12 --ep postgres -p 5432 -u perdure --db $$1"
          $$tool create
          $$tool setup-schema -v 0.0
          $$tool update-schema -d "/etc/temporal/schema/postgresql/v12/$$2/versioned"
        }
        prepare temporal temporal
        prepare temporal_visibility visibility
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    environment:
      DB: postgres12
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: perdure
      POSTGRES_PWD: *password
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/perdure.yaml
    volumes: ["./temporal.yaml:/etc/temporal/perdure.yaml:ro"]
    ports: ["127.0.0.1:7233:7233"]
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
      interval: 2s
      retries: 60
    depends_on:
      temporal-schema: {condition: service_completed_successfully}

  temporal-namespace:
    image: *tools
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    entrypoint: [sh, -euc]
    command:
      - |
        for attempt in $$(seq 60); do
          temporal workflow count --namespace default && exit
          temporal operator namespace create --namespace default --retention 72h || true
          sleep 2
        done
        exit 1
    depends_on:
      temporal: {condition: service_healthy}

  temporal-ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports: ["127.0.0.1:8233:8080"]
    depends_on:
      temporal: {condition: service_healthy}

volumes:
  postgres:
