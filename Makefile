PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo test quick studies lint notebooks bench

demo: .venv/has-package
	$(BIN)/ppmodels demo --report report.html

# Many tests start a new Python, which need not compile the source again.
test: .venv/has-dev
	$(BIN)/python -m compileall -q ppmodels inference
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow"

quick: .venv/has-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow and not long"

studies: .venv/has-dev
	$(BIN)/pytest -m slow

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

notebooks: .venv/has-dev
	$(BIN)/python notebooks/refresh.py
	$(BIN)/python docs/boundaries.py

bench: .venv/has-laplace .venv-nutpie/has-nutpie .venv-sbi/has-sbi
	$(if $(DATA),,$(error name the data folder, as in make bench DATA=path; see benchmarks/README.md))
	$(BIN)/python benchmarks/gradients.py
	taskset -c 0 $(BIN)/python benchmarks/layer_gradients.py
	taskset -c 0 $(BIN)/python benchmarks/layer_backends.py
	$(BIN)/python benchmarks/threads.py
	$(BIN)/python benchmarks/ripley.py "$(DATA)"
	$(BIN)/python benchmarks/memory.py "$(DATA)"
	$(BIN)/python benchmarks/tables.py "$(DATA)"
	$(BIN)/python benchmarks/more_tables.py "$(DATA)"
	$(BIN)/python benchmarks/single.py "$(DATA)"
	$(BIN)/python benchmarks/verdict.py
	$(BIN)/python benchmarks/laplace.py "$(DATA)"
	$(BIN)/python benchmarks/cnn.py
	$(BIN)/python benchmarks/size.py
	$(BIN)/python benchmarks/sampling.py "$(DATA)"
	$(BIN)/python benchmarks/mclmc_bias.py
	$(BIN)/python benchmarks/minibatch_bias.py
	$(BIN)/python benchmarks/long_tables.py "$(DATA)"
	$(BIN)/python benchmarks/long_memory.py
	$(BIN)/python benchmarks/regression.py "$(DATA)"
	$(BIN)/python benchmarks/families.py "$(DATA)"
	$(BIN)/python benchmarks/hmm_scores.py "$(DATA)"
	$(BIN)/python benchmarks/hmm_gradients.py
	$(BIN)/python benchmarks/hmm_scaling.py
	$(BIN)/python benchmarks/version_space.py
	$(BIN)/python benchmarks/inversion.py
	$(BIN)/python benchmarks/inversion.py --rows 10000 --members 1

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-package: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

# Without dependencies, or these would bring torchvision and with it another torch.
.venv/has-laplace: .venv/has-bench
	$(BIN)/python -m pip install --no-deps laplace-torch==0.5.1 curvlinops-for-pytorch==3.0.1 \
		backpack-for-pytorch torchmetrics lightning-utilities einops einconv linear_operator unfoldNd
	touch $@

# PyMC needs an older Numba than ours, so nutpie has an environment of its own.
.venv-nutpie/has-nutpie:
	$(PYTHON) -m venv .venv-nutpie
	.venv-nutpie/bin/python -m pip install nutpie==0.16.8 pymc==5.28.5 pytensor==2.38.3
	touch $@

# So has sbi, with the same torch as ours.
.venv-sbi/has-sbi:
	$(PYTHON) -m venv .venv-sbi
	.venv-sbi/bin/python -m pip install torch==2.13.0 sbi==0.28.1
	touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@
