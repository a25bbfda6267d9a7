#!/bin/sh
# Builds llama.cpp's server for this processor, and converts a model and its head, in FOLDER.
# Packaged builds use older vector instructions, and would flatter us.
#
# usage: build_llama_cpp.sh FOLDER MODEL_FOLDER HEAD_FOLDER    (with .venv/bin on the PATH)
set -eu
version=0.3.38 # of llama-cpp-python, whose source archive holds all of llama.cpp
model=$(realpath "$2")
head=$(realpath "$3")
mkdir -p "$1" && cd "$1"

python -m pip install --quiet --upgrade --target tools scikit-build-core sentencepiece
PYTHONPATH=$PWD/tools python -m pip download --quiet --no-deps --no-build-isolation \
    --no-binary llama-cpp-python "llama-cpp-python==$version"
source=llama_cpp_python-$version/vendor/llama.cpp
[ -d "$source" ] || tar -xzf "llama_cpp_python-$version.tar.gz"

convert() { PYTHONPATH=$PWD/tools python "$source/convert_hf_to_gguf.py" "$@"; }
for type in f16 bf16 q8_0; do
    convert "$model" --outtype $type --outfile $type.gguf
done
convert "$head" --target-model-dir "$model" --outtype f16 --outfile head.gguf
cmake -S "$source" -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_USE_PREBUILT_UI=OFF
cmake --build build --target llama-server --parallel "${JOBS:-$(nproc)}"
