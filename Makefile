# Each target but test-gpu sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= auto
BIN := $(VENV)/bin

# A file's tests stay together and in order, since they may share ranks or a server. The variable
# lets the tests fork on macOS.
PYTEST := OBJC_DISABLE_INITIALIZE_FORK_SAFETY=YES $(BIN)/python -m pytest \
	--numprocesses=$(JOBS) --maxprocesses=8 --dist=loadfile

.PHONY: demo test test-fast test-gpu test-slurm lint docs benchmark chromium visdom timm ipopt minio
.PRECIOUS: $(VENV)/.installed-%

demo: $(VENV)/.installed-examples
	$(BIN)/python examples/digits.py

# What cannot be set up here is no error: the tests name what they had to skip.
test: $(VENV)/.installed-test
	@echo "Setting up Chromium, Visdom, timm, MinIO and cyipopt, where possible. See $(VENV)/setup.log."
	@{ $(MAKE) -k chromium visdom timm minio; .ci/install-ipopt $(BIN)/python; } >$(VENV)/setup.log 2>&1 || true
	$(PYTEST)

test-fast: $(VENV)/.installed-test
	$(PYTEST) -m "not slow"

# Installs nothing. The machine's own pytest plugins stay out, since their warnings would be errors.
test-gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTHON) -m pytest --gpu tests
	$(PYTHON) -m benchmarks.gpu

# Starts munge and a Slurm cluster of one node on 127.0.0.1, in a temporary folder.
test-slurm: $(VENV)/.installed-test
	.ci/install-debian slurm-wlm munge
	STOKER_TEST_SLURM=1 PATH="$$PATH:/usr/sbin" $(BIN)/python -m pytest -m slurm tests/examples

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	.ci/lint-page

# Any warning, such as a broken link, is an error.
docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build

benchmark: $(VENV)/.installed-benchmarks ipopt minio chromium
	$(BIN)/python -m benchmarks

# Playwright's own build, if the machine has no browser.
chromium: $(VENV)/.installed-test
	$(BIN)/python tests/requirements.py chromium || \
		PLAYWRIGHT_BROWSERS_PATH="$(abspath $(VENV))/browsers" \
		PLAYWRIGHT_DOWNLOAD_CONNECTION_TIMEOUT=5000 \
		$(BIN)/python -m playwright install --only-shell chromium

visdom: $(VENV)/visdom/.installed

timm: $(VENV)/.timm

# The S3 server that the tests start. Without micromamba, moto's stands in.
minio: | $(BIN)/python
	if [ ! -x $(VENV)/minio/bin/minio ] && command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(abspath $(VENV))/minio" \
			--override-channels --channel conda-forge minio-server; \
	fi

ipopt: $(VENV)/.installed-examples
	.ci/install-ipopt $(BIN)/python --system

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Stoker needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

# The server that the tests start. It has an environment of its own, because the release for
# Python 3.11 builds only with an old setuptools.
$(VENV)/visdom/.installed: | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "setuptools>=77,<80" wheel
	$(@D)/bin/python -m pip install --quiet --no-build-isolation \
		"visdom==0.2.4; python_version < '3.12'" "visdom==0.3.1; python_version >= '3.12'"
	touch $@

# For its EMA alone. The torchvision that it asks for would replace the pinned torch.
$(VENV)/.timm: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps "timm>=1.0"
	touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
