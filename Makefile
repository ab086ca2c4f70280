PYTHON ?= python3
VENV := .venv
PIP ?= $(VENV)/bin/python -m pip
RUN := PATH="$(CURDIR)/$(VENV)/bin:$$PATH"

.PHONY: install repro test test-quick test-slow record-stages lint ui

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --constraint constraints.txt --editable '.[train,dev]'
	touch $@

repro: install
	$(RUN) overflight demo
	$(RUN) dvc repro

# Two processes of one thread each: the pipeline's tests are long, and the rest fit beside them.
test: install
	$(RUN) OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: install
	$(RUN) pytest -m slow

# The tests that train no network, and start no browser, server or pipeline.
QUICK_TESTS := tests/analysis tests/calibration tests/cli tests/data tests/inference tests/metrics tests/ops \
	tests/postprocessing tests/importers/test_importer.py tests/mapping/test_output.py tests/mapping/test_photos.py \
	tests/situation/test_access.py tests/situation/test_mosaics.py tests/vqa/test_asking.py tests/flows/test_inbox.py

test-quick: install
	$(RUN) OMP_NUM_THREADS=1 pytest --numprocesses 2 --dist loadfile $(QUICK_TESTS)

# Run this after incrementing a version in flows/overflight_flows/stage_versions.py.
record-stages: install
	$(RUN) RECORD_STAGE_OUTPUTS=1 pytest tests/flows/test_stage_versions.py

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

ui: install
	$(RUN) overflight ui
