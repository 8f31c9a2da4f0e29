"""Load an exported model with `from_pretrained`, and continue a sentence. This does not import ckptd.

ckptd export gpt2 tuned --format hf --store s3://bucket/prefix
python examples/generate.py tuned
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.folder)
model, loading = AutoModelForCausalLM.from_pretrained(args.folder, output_loading_info=True)
print(f"missing: {sorted(loading['missing_keys'])}, unexpected: {sorted(loading['unexpected_keys'])}")
print(f"tied: {model.get_output_embeddings().weight is model.get_input_embeddings().weight}")

prompt = tokenizer("A class definition", return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=20, no_repeat_ngram_size=1, pad_token_id=model.config.eos_token_id)
print(tokenizer.decode(tokens[0]))
