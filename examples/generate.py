"""Load exported weights with `from_pretrained`, and continue a sentence. This does not import ckptd.

ckptd export gpt2 tuned/model.safetensors --item model --store s3://bucket/prefix
python examples/generate.py tuned
"""

import argparse

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder")
parser.add_argument("--model", default="distilbert/distilgpt2", help="where the config and the tokenizer come from")
args = parser.parse_args()

config, tokenizer = AutoConfig.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
config.save_pretrained(args.folder)
model, loading = AutoModelForCausalLM.from_pretrained(args.folder, output_loading_info=True)
print(f"missing: {sorted(loading['missing_keys'])}, unexpected: {sorted(loading['unexpected_keys'])}")
print(f"tied: {model.get_output_embeddings().weight is model.get_input_embeddings().weight}")

prompt = tokenizer("A class definition", return_tensors="pt")
print(
    tokenizer.decode(
        model.generate(**prompt, max_new_tokens=20, no_repeat_ngram_size=1, pad_token_id=config.eos_token_id)[0]
    )
)
