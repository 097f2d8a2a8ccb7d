PYTHON ?= python3
BIN := .venv/bin
# pip compiles every module of every library, which takes a minute. Python compiles and caches only those in use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test lint

demo: .venv/installed
	$(BIN)/otk demo

docs: .venv/installed
	rm -rf site
	$(BIN)/python docs/build_api.py site

# Two workers and their subprocesses share the cores, where idle OpenMP threads would spin.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# mypy and import-linter read the installed form, in which the directories beside otk/ are its subpackages.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --target build/installed .
	cd build/installed && $(CURDIR)/$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p otk
	cd build/installed && $(CURDIR)/$(BIN)/lint-imports --no-cache ../../pyproject.toml

.venv/installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --editable ".[dev]"
	touch $@
