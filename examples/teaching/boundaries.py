"""Classify the circle, XOR and the spiral with one spec, and draw the decision boundaries."""

from matplotlib.figure import Figure

from common import accuracy, fit, save
from plane import circle, draw_boundary, spiral, xor

figure = Figure(figsize=(9.6, 3.5), layout="constrained")
sets = {"Circle": circle, "XOR": xor, "Spiral": spiral}
for panel, (name, sample) in zip(figure.subplots(1, 3), sets.items(), strict=True):
    training, (points, classes) = sample(600, seed=0), sample(5000, seed=1)
    model = fit("classifier.mod", *training, steps=600)
    title = f"{name}: {accuracy(model(points), classes):.1%} held out"
    print(title)
    draw_boundary(panel, model, training)
    panel.set_title(title)
save(figure, "boundaries.png")
