# Each target makes the virtual environment that it needs.
PYTHON ?= python3

.PHONY: demo test docs clean

demo: .venv/demo/ready
	.venv/demo/bin/polytape demo $(ARGS)

test: .venv/test/ready
	.venv/test/bin/tox run $(ARGS)

docs: .venv/test/ready
	.venv/test/bin/tox run -e docs

.venv/demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv/demo
	.venv/demo/bin/python -m pip install --quiet --editable '.[opencl]'
	touch $@

.venv/test/ready:
	$(PYTHON) -m venv .venv/test
	.venv/test/bin/python -m pip install --quiet 'tox>=4.22'
	touch $@

clean:
	rm -rf .venv .tox dist site digits.tape
