#!/bin/sh
# usage: set_up.sh FOLDER PIP
# Installs each tool into a folder of its own below FOLDER. On PYTHONPATH, such a folder hides the newer transformers
# that Optimum cannot import, and leaves torch and ONNX Runtime to the environment of PIP.
set -eu
folder=$1 pip=$2
rm -rf "$folder/optimum" "$folder/genai"

"$pip" install --quiet --no-deps --target "$folder/optimum" optimum==2.1.0 optimum-onnx==0.1.0 \
    sentence-transformers==5.1.2 transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
"$pip" install --quiet requests scikit-learn
"$pip" install --quiet --no-deps --target "$folder/genai" onnxruntime-genai==0.18.0

# The install scripts would only download ONNX Runtime's CUDA libraries.
mkdir -p "$folder/transformers.js"
npm install --prefix "$folder/transformers.js" --ignore-scripts --no-audit --no-fund @huggingface/transformers@4.3.2
