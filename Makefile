PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin
# One more than two cores have, as the tests often wait for a server.
PROCESSES ?= 3
PYTEST := $(BIN)/pytest --numprocesses $(PROCESSES)
# vLLM's, and the newest.
OTHER_TRITONS ?= 3.8 newest
# The tests run its first two layers, and have no network.
REAL_MODEL := .venv/SmolLM2-135M/model.safetensors
# Each of these is installed as warptune.NAME, and client/ as warptune itself.
FOLDERS := cli db kernels runtime service tuner web

.PHONY: install run test test-exhaustive test-other-tritons test-unconstrained lint constraints

install: .venv/installed

run: install
	exec $(BIN)/warptune serve --port $(PORT) $(ARGS)

# A file's tests share its servers and builds. Files go in their own order, which has the long ones early.
test: install $(REAL_MODEL)
	tests/support/loopback_only $(PYTEST) --dist loadfile --no-loadscope-reorder -m "not exhaustive" $(ARGS)

# The rest of the compile matrices: every target, suite and start.
test-exhaustive: install
	tests/support/loopback_only $(PYTEST) -m exhaustive $(ARGS)

# The tests that compile kernels, on other Tritons. Each lies beside the pinned one, and shadows it for its run.
test-other-tritons: $(addprefix test-triton-,$(OTHER_TRITONS))

test-triton-%: install
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --upgrade --target .venv/triton-$* \
		'triton$(if $(filter newest,$*),,==$*.*)'
	PYTHONPATH="$(CURDIR)/.venv/triton-$*" tests/support/loopback_only $(PYTEST) -m "compiles and not exhaustive" $(ARGS)

# Both packages as a user gets them: with the newest dependencies, outside the checkout.
test-unconstrained: install
	.ci/unconstrained

# mypy does not follow setuptools' mapping of folders to packages, so it reads a tree of links.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@tree=$$(mktemp -d) && trap 'rm -r "$$tree"' EXIT && mkdir "$$tree/warptune" && \
	ln -s "$(CURDIR)"/client/*.py $(foreach folder,$(FOLDERS),"$(CURDIR)/$(folder)") "$$tree/warptune" && \
	cd "$$tree" && "$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p warptune

# Pins what is installed now.
constraints:
	pins=$$(grep '^#' constraints.txt && $(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable --exclude pip) && \
	echo "$$pins" > constraints.txt

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[test]'
	touch $@

$(REAL_MODEL): | .venv/installed
	$(BIN)/hf download HuggingFaceTB/SmolLM2-135M config.json tokenizer.json tokenizer_config.json $(@F) --local-dir $(@D)

# uv installs torch several times faster than pip. Debian's Python makes a venv with pip only if python3-venv is there.
$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("warptune needs Python 3.11 or newer: make PYTHON=python3.12")'
	if $(PYTHON) -c 'import ensurepip' 2>/dev/null; then \
		$(PYTHON) -m venv .venv && $(BIN)/python -m pip install --quiet --constraint constraints.txt uv; \
	elif $(PYTHON) -c 'import pip' 2>/dev/null; then \
		$(PYTHON) -m venv --without-pip .venv && \
		$(PYTHON) -m pip --python $(BIN)/python install --quiet --constraint constraints.txt uv; \
	else \
		echo "This Python has no pip. On Debian and Ubuntu: apt-get install python3-venv" >&2; exit 1; \
	fi
