"""lmexp's GPTQ as a GGUF file in llama.cpp, beside llama.cpp's own Q4_0. Its programs must be on the PATH."""

import json
import tempfile
from pathlib import Path

from llama_programs import llama_cpp, llama_cpp_perplexity

from lmexp import load_model, load_tokenizer, quantize_model
from lmexp.quant.gguf.export import BLOCK, write_gguf
from quantize import WINDOW, perplexity, text_parser, windows

if __name__ == "__main__":
    parser = text_parser(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    source, tokenizer = load_model(args.model), load_tokenizer(args.model)
    calibration, test = (windows(tokenizer, file, args.windows) for file in (args.calibration, args.test))
    model = quantize_model(source, "int4_gptq", BLOCK, calibration)
    # llama-perplexity scores the second half of each window.
    print(f"lmexp, int4_gptq: perplexity {perplexity(model, test, first=WINDOW // 2):.2f}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        ours, full, plain = (Path(scratch, f"{name}.gguf") for name in ("int4_gptq", "float", "Q4_0"))
        write_gguf(model, tokenizer, ours)
        write_gguf(source, tokenizer, full)
        # Like ours, with float embeddings.
        llama_cpp("llama-quantize", "--token-embedding-type", "bf16", full, plain, "Q4_0", args.threads)

        listed = llama_cpp("llama-tokenize", "-m", ours, "-f", args.test, "--ids", "--no-escape").stdout
        expected = tokenizer.encode(args.test.read_text(encoding="utf-8"))
        print(f"llama.cpp gives the same {len(expected):,} token ids: {json.loads(listed) == expected}")
        for file in ours, plain:
            options = "-c", WINDOW, "--chunks", args.windows, "-t", args.threads
            figure = llama_cpp_perplexity("-m", file, "-f", args.test, *options)
            print(
                f"llama.cpp, {file.stem}: perplexity {figure:.2f}, {file.stat().st_size / 1e6:.1f} MB",
                flush=True,
            )
