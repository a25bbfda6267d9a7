"""One wheel with the core (sgl_eagle3) and its SGLang adapter (sgl_eagle3_srt)."""

from runpy import run_path

from setuptools import find_packages, setup

setup(
    name="sgl-eagle3",
    version=run_path("sgl_eagle3/__init__.py")["__version__"],
    description="Safe, fast EAGLE3 speculative decoding for SGLang",
    license="Apache-2.0",
    license_files=["LICENSE"],
    python_requires=">=3.11",
    packages=find_packages(include=["sgl_eagle3", "sgl_eagle3.*"]) + find_packages("python"),
    package_dir={"sgl_eagle3": "sgl_eagle3", "sgl_eagle3_srt": "python/sgl_eagle3_srt"},
    package_data={
        "sgl_eagle3": ["py.typed", "heads/**/*", "prompts/*.txt", "check/flag_tables/*.txt"],
        "sgl_eagle3_srt": ["py.typed", "**/*.c", "**/*.h"],
    },
    # No torch and no SGLang here: installing the plugin must not move a user's pins.
    # No floors either: older SGLang pins an older Hub client, and we work with 0.x, 1.x and 2.x.
    install_requires=["httpx", "huggingface_hub", "numpy", "pyyaml", "rich", "safetensors"],
    extras_require={
        "serve": ["sglang>=0.5.23,<=1.0.1"],
        "train": ["jinja2", "psutil", "pyarrow", "torch>=2.9", "transformers>=5"],
        "plot": ["matplotlib"],
        "dev": ["hypothesis", "import-linter", "mypy", "pytest", "pytest-xdist", "ruff", "scipy"],
    },
    entry_points={
        "console_scripts": ["sgl-eagle3 = sgl_eagle3.cli.main:main"],
        "sglang.srt.plugins": ["sgl_eagle3 = sgl_eagle3_srt.plugin:install"],
        "sglang.srt.platforms": ["sgl_eagle3_cpu = sgl_eagle3_srt.cpu.activation:activate"],
    },
)
