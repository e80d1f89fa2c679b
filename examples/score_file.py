"""Score UTF-8 text files, each a document, with a pretrained model from Hugging Face.

pip install ".[torch,plot]" transformers
python examples/score_file.py book.txt --plot book.png
"""

import argparse
import os
import pathlib

# Keras reads this as it is imported. The models of transformers need torch.
os.environ["KERAS_BACKEND"] = "torch"

import keras
from transformers import AutoModelForCausalLM, AutoTokenizer

from keras_perplexity import evaluate_corpus

summary = __doc__.splitlines()[0]
parser = argparse.ArgumentParser(description=summary)
parser.add_argument("files", nargs="+", type=pathlib.Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--stride", type=int, help="overlap the windows, so tokens get more context")
parser.add_argument("--save", help="write the report to this JSON file")
parser.add_argument("--plot", help="draw the report into this image file")
args = parser.parse_args()

# Put the model on the device where Keras puts its tensors, which is a GPU if there is one.
device = keras.ops.zeros(()).device
model = AutoModelForCausalLM.from_pretrained(args.model).to(device)
tokenizer = AutoTokenizer.from_pretrained(args.model)

report = evaluate_corpus(model, args.files, tokenizer=tokenizer, stride=args.stride)
print(report)
if args.save:
    report.save(args.save)
if args.plot:
    figure = report.plot()
    figure.savefig(args.plot)
