"""Read scikit-learn's handwritten digits with a residual MLP, and show those it finds hardest."""

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from common import accuracy, fit, save

digits = load_digits()
# Pixels from 0 to 1 have the size that the checker assumes of an input.
pixels, classes = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target).long()
order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(0))
held_out, training = order.tensor_split([len(order) // 4])

model = fit("digits.mod", pixels[training], classes[training], steps=100)
pixels, classes = pixels[held_out], classes[held_out]
scores = model(pixels)
title = f"Digits: {accuracy(scores, classes):.1%} held out"
print(title)

figure = Figure(figsize=(9, 2.7), layout="constrained")
figure.suptitle(f"{title}. The 20 hardest of {len(held_out)}, with mistakes in red")
hardest = scores.log_softmax(-1)[range(len(classes)), classes].argsort()[:20]
for panel, row in zip(figure.subplots(2, 10).flat, hardest, strict=True):
    guess, truth = int(scores[row].argmax()), int(classes[row])
    panel.imshow(pixels[row].view(8, 8).numpy(), cmap="gray_r")
    panel.set(xticks=[], yticks=[])
    if guess == truth:
        panel.set_title(str(truth), fontsize=10)
    else:
        panel.set_title(f"{truth} read as {guess}", fontsize=9, color="tab:red")
save(figure, "digits.png")
