"""Other people's models, unwrapped. `./x bench families` checks many more."""

import sys
from pathlib import Path

import peft
import torch
from torch.nn.utils.rnn import pad_sequence

from support import Case

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench"))
import families


def padded(items):
    ids = pad_sequence([it["input_ids"] for it in items], batch_first=True)
    mask = (ids > 0).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(ids == 0, -100)}


class Libraries(Case):
    def test_a_few_families_pass_the_check(self):
        for library, name in [
            ("transformers", "t5"),
            ("transformers", "whisper"),
            ("transformers", "segformer"),
            ("timm", "test_efficientnet"),
            ("timm", "test_vit"),
            ("torchvision", "shufflenet_v2_x0_5"),
        ]:
            with self.subTest(name):
                self.assertIsNone(families.check(library, name).reason)

    def test_lora_on_a_llama_trains_as_in_pytorch(self):
        llama, _ = families.of_transformers("llama")
        model = peft.get_peft_model(llama, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
        before = {name: it.clone() for name, it in model.state_dict().items()}
        data = [{"input_ids": torch.randint(1, 99, [3 + nth * 5 % 11])} for nth in range(43)]
        self.assert_trains_as_pytorch(model, data, None, collate_fn=padded, ranks=2)
        changed = {name for name, it in model.state_dict().items() if not it.equal(before[name])}
        self.assertEqual(changed, {name for name in before if "lora_" in name})
