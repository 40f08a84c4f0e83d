"""Embeds with ONNX Runtime or OpenVINO in int8, in the environment that install_peers.sh makes.

Each line of input asks for some texts to be embedded, and a line of output gives the seconds.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
CONTEXT = 256

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.enable_truncation(CONTEXT)
tokenizer.no_padding()


def padded(batch: list[list[int]]) -> dict[str, np.ndarray]:
    ids = np.zeros((len(batch), max(map(len, batch))), np.int64)
    for row, tokens in zip(ids, batch, strict=True):
        row[: len(tokens)] = tokens
    mask = (ids > 0).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def onnx_runtime(threads: int, fused: bool):
    """The published int8 file, or one that is quantised after attention has been fused."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    file = Path(sys.prefix, "fused-int8.onnx")
    if not fused:
        file = hf_hub_download(EXPORT, "onnx/model_quantized.onnx")
    elif not file.exists():
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        model = optimize_model(hf_hub_download(EXPORT, "onnx/model.onnx"), opt_level=0)
        model.save_model_to_file(str(file))
        settings = {"per_channel": True, "reduce_range": True}
        quantize_dynamic(file, file, extra_options={"DefaultTensorType": 1}, **settings)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    return lambda inputs: session.run(None, inputs)[0]


def open_vino(threads: int, sample: list[str]):
    """Weights and activations in int8, by the recipe that sentence-transformers uses."""
    import openvino

    core, file = openvino.Core(), Path(sys.prefix, "int8.xml")
    if not file.exists():
        import nncf

        data = nncf.Dataset([padded([each.ids]) for each in tokenizer.encode_batch(sample[:100])])
        model = core.read_model(hf_hub_download(EXPORT, "onnx/model.onnx"))
        openvino.save_model(nncf.quantize(model, data, model_type=nncf.ModelType.TRANSFORMER), file)
    compiled = core.compile_model(file, "CPU", {"INFERENCE_NUM_THREADS": threads})
    return lambda inputs: compiled(inputs, share_outputs=True)[0]


def embed(run, texts: list[str], batch_size: int) -> np.ndarray:
    tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
    order, pooled = np.argsort([len(each) for each in tokens]), []
    for first in range(0, len(texts), batch_size):
        inputs = padded([tokens[index] for index in order[first : first + batch_size]])
        pooled.append((inputs["attention_mask"][:, None].astype(np.float32) @ run(inputs))[:, 0])
    vectors = np.concatenate(pooled)[np.argsort(order)]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    name, threads = sys.argv[1], int(sys.argv[2])
    answers, sys.stdout, run = sys.stdout, sys.stderr, None
    for line in sys.stdin:
        texts, batch_size = json.loads(line)
        if not run and name == "OpenVINO":
            run = open_vino(threads, texts)
        run = run or onnx_runtime(threads, "fused" in name)
        started = time.perf_counter()
        vectors = embed(run, texts, batch_size)
        print(
            json.dumps([time.perf_counter() - started, vectors.tolist()]), file=answers, flush=True
        )


if __name__ == "__main__":
    main()
