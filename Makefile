PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Each of these is installed as warptune.NAME, and client/ as warptune itself.
FOLDERS := cli db kernels service tuner web

.PHONY: lint

# mypy does not follow setuptools' mapping of folders to packages, so it reads a tree of links.
lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@tree=$$(mktemp -d) && trap 'rm -r "$$tree"' EXIT && mkdir "$$tree/warptune" && \
	ln -s "$(CURDIR)"/client/*.py $(foreach folder,$(FOLDERS),"$(CURDIR)/$(folder)") "$$tree/warptune" && \
	cd "$$tree" && "$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" -p warptune
