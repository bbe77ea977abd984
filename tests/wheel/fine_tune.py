"""A user's script, which fine-tunes a pretrained model on two ranks."""

import sys

import torch

import trainer

name, out = sys.argv[1:]
torch.manual_seed(0)

if name == "distilbert":
    import transformers

    hub = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(hub)
    moods = [["dull", "awful", "a waste of time"], ["good", "a delight", "quite wonderful"]]
    things = ["film", "book", "meal", "hotel", "long concert", "old play", "trip"]
    data = [
        {**tokenizer(f"The {thing} was {word}."), "label": label}
        for thing in things
        for label, words in enumerate(moods)
        for word in words
    ]
    options, lr = {"collate_fn": transformers.DataCollatorWithPadding(tokenizer)}, 5e-5
else:
    import timm

    class Stripes(torch.utils.data.Dataset):
        def __len__(self):
            return 42

        def __getitem__(self, index):
            image = torch.randn(3, 64, 64) / 2 + torch.sin(torch.arange(64) + 6 * torch.rand([]))
            return image.mT if index % 2 else image, index % 2

    model, data = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2), Stripes()
    options, lr = {"loss": torch.nn.functional.cross_entropy}, 1e-3

config = {
    "optimizer": {"kind": "adamw", "lr": lr},
    "train": {"epochs": 12, "batch": 42, "micro_batch": 6},
}
trainer.fit(model, data, eval_data=data, config=config, out=out, ranks=2, device="cpu", **options)
