"""Tiny models of real architectures."""

import peft
import transformers as hf

TEXT = {"vocab_size": 50, "max_position_embeddings": 16}
BLOCKS = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def gpt2():
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2)
    )


def llama(kind=hf.LlamaForCausalLM):
    return kind(hf.LlamaConfig(**TEXT, **BLOCKS))


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return hf.ResNetForImageClassification(config)


def lora():
    targets = ["q_proj", "v_proj", "embed_tokens", "lm_head"]
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=targets))
