"""Score UTF-8 text files, each a document, with a pretrained model from Hugging Face.

pip install ".[torch,plot]" transformers
python examples/score_file.py book.txt --plot book.png
"""

import argparse
import os
import pathlib

os.environ["KERAS_BACKEND"] = "torch"

import keras
from transformers import AutoModelForCausalLM, AutoTokenizer

from keras_perplexity import evaluate_corpus

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("files", nargs="+", type=pathlib.Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--context-length", type=int, default=1024)
parser.add_argument("--stride", type=int)
parser.add_argument("--save", help="write the report to this JSON file")
parser.add_argument("--plot", help="draw the report into this image file")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model).to(keras.ops.zeros(()).device)
report = evaluate_corpus(
    model,
    args.files,
    context_length=args.context_length,
    stride=args.stride,
    from_logits=True,
    tokenizer=tokenizer,
    bos_token_id=tokenizer.eos_token_id
    if tokenizer.bos_token_id is None
    else tokenizer.bos_token_id,
)
print(report)
if args.save:
    report.save(args.save)
if args.plot:
    report.plot().savefig(args.plot)
