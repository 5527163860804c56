PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo inbox gate test lint backends keycloak conformance bench injections simulate kills

demo: .venv/product
	$(BIN)/spanseal demo

# After `make demo`, which leaves a call waiting.
inbox: .venv/product
	$(BIN)/spanseal serve --inbox-as user:dana --open

# A gate service, the inbox, and a sample agent that holds only a credential.
gate: .venv/product
	$(BIN)/python examples/behind_a_gate.py --open

# `make test TESTS=tests/policy` runs only some. Three workers keep two cores busy, as tests often wait.
WORKERS ?= 3
test: .venv/development
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(TESTS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Seeded workers against a model, on both stores. `make simulate SECONDS=3600` runs longer, and `SEED=7` replays one.
simulate: .venv/development
	SIMULATE_SECONDS=$(or $(SECONDS),120) SIMULATE_SEED=$(SEED) SIMULATE_STEPS=$(STEPS) \
	  $(BIN)/pytest -q -s --timeout 0 tests/simulation -k keep_the_promises

# Kills workers at random moments, on both stores. `make kills KILLS=10000` goes on for longer.
kills: .venv/development
	KILLS=$(or $(KILLS),200) $(BIN)/pytest -n 2 --timeout 0 tests/ledger/test_faults.py tests/service -k killed_at_random

# Signs in to the inbox through a real Keycloak, which needs Maven and Java, and is too slow for every run.
keycloak: .venv/development .tools/keycloak/bin/kc.sh
	$(BIN)/pytest tests/viewer/through_keycloak.py

# MCP's official suite, directly and through the gateway. It starts a server for each session, which takes minutes.
conformance: .venv/development .tools/mcp/installed
	$(BIN)/pytest --timeout 0 tests/adapters/mcp/conformance.py

.tools/keycloak/bin/kc.sh:
	mvn --quiet --batch-mode dependency:copy -Dartifact=org.keycloak:keycloak-quarkus-dist:26.7.3:tar.gz \
	  -Dmdep.stripVersion -DoutputDirectory=.tools/keycloak
	cd .tools/keycloak && tar -xzf *.tar.gz --strip-components 1 && rm *.tar.gz

# `make bench ROWS="latency gate"` measures only some rows.
bench: .venv/development .tools/rivals/installed .tools/fastmcp/installed
	$(BIN)/python benchmarks/run.py .tools/rivals/bin/python $(ROWS)

# AgentDojo's recorded calls through the gate. It has an environment of its own, as it brings many packages.
injections: .tools/agentdojo/installed
	.tools/agentdojo/bin/python benchmarks/injections.py

.tools/agentdojo/installed: pyproject.toml | .venv/development
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python agentdojo==0.1.35 -e .
	touch $@

.tools/rivals/installed .tools/fastmcp/installed: .tools/%/installed: benchmarks/%.txt | .venv/development
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python -r $<
	touch $@

# The programs that some tests start. Without them, those tests are skipped.
GO_PEERS := $(patsubst tests/peers/%/go.mod,.tools/peers/%,$(wildcard tests/peers/*/go.mod))
PYTHON_PEERS := $(patsubst tests/peers/%.txt,.tools/%/installed,$(wildcard tests/peers/*.txt))
backends: .tools/jaeger/bin/jaeger-all-in-one .tools/mlflow/bin/mlflow .tools/zipkin/zipkin-server-slim.jar
backends: $(PYTHON_PEERS) $(GO_PEERS) .tools/openid/installed .tools/typescript/installed .tools/older-mcp/installed
backends: .tools/model/server/bin/llama-server .tools/model/model.gguf

# tests/peers/NAME/go.mod names one program in a `tool` line. Without optimisation and debug data it builds sooner.
.SECONDEXPANSION:
.tools/peers/%: tests/peers/%/go.mod $$(wildcard tests/peers/%/*.go)
	go build -C $(<D) -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' -o $(CURDIR)/$@ tool
	touch $@

# tests/peers/NAME.txt lists what a second environment holds beside spanseal's own dependencies.
.tools/%/installed: tests/peers/%.txt pyproject.toml | .venv/development
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python -r pyproject.toml -r $<
	touch $@

# The lowest versions that pyproject.toml allows. The inbox is apart, because Authlib lifts cryptography.
LOWEST := .tools/lowest/installed .tools/lowest-inbox/installed
backends: $(LOWEST)
.tools/lowest/installed: EXTRAS := viewer notify postgres
.tools/lowest-inbox/installed: EXTRAS := inbox
$(LOWEST): pyproject.toml | .venv/development
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --resolution lowest-direct --only-binary :all: -r $< \
	  $(addprefix --extra ,$(EXTRAS))
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --no-deps .
	touch $@

# AutoGen's MCP clients need mcp 1.x. A test puts this folder ahead of the environment's own.
.tools/older-mcp/installed: | .venv/development
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(@D) \
	  mcp==1.30.0 'httpx-sse==0.4.*' 'pydantic-settings==2.*' 'python-dotenv==1.*'
	touch $@

.tools/openid/installed: tests/peers/openid/package.json tests/peers/openid/package-lock.json
	mkdir -p $(@D)
	cp $^ $(@D)
	cd $(@D) && npm ci --silent --ignore-scripts
	touch $@

.tools/typescript/installed: examples/typescript/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	cd $(@D) && npm install --silent --ignore-scripts --no-package-lock
	touch $@

# MCP's own clients, servers and conformance suite, which need a newer Node than Debian has.
backends: .tools/mcp/installed
.tools/mcp/installed: $(wildcard tests/peers/mcp/*) | .tools/mcp/node/bin/node
	cp $^ $(@D)
	cd $(@D) && PATH="$$PWD/node/bin:$$PATH" npm ci --silent --ignore-scripts
	touch $@

.tools/mcp/node/bin/node:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/mcp/node --channel conda-forge nodejs=24

backends: .tools/coding-agents/installed
.tools/coding-agents/installed: tests/peers/coding-agents/package.json tests/peers/coding-agents/package-lock.json
	mkdir -p $(@D)
	cp $^ $(@D)
	cd $(@D) && npm ci --silent --ignore-scripts
	touch $@

.tools/jaeger/bin/jaeger-all-in-one:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/jaeger --channel conda-forge jaeger-all-in-one

.tools/zipkin/zipkin-server-slim.jar:
	mvn --quiet --batch-mode dependency:copy -Dartifact=io.zipkin:zipkin-server:3.5.1:jar:slim \
	  -Dmdep.stripVersion -DoutputDirectory=$(@D)

.tools/mlflow/bin/mlflow: | .venv/development
	$(BIN)/python -m venv --clear --without-pip .tools/mlflow
	$(BIN)/uv pip install --quiet --python .tools/mlflow/bin/python mlflow==3.18.2

.tools/model/server/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/model/server --channel conda-forge 'llama.cpp=9222=cpu*'

.tools/model/model.gguf: tests/peers/model/convert.py tests/peers/model/requirements.txt | .venv/development
	$(BIN)/python -m venv --clear --without-pip $(@D)/converter
	$(BIN)/uv pip install --quiet --python $(@D)/converter/bin/python -r $(<D)/requirements.txt
	$(@D)/converter/bin/python $< $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[gate,viewer]'
	touch $@

.venv/development: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@ .venv/product
