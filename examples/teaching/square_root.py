"""Learn the square root between 0 and 1, and see what the network makes of larger numbers."""

import torch
from matplotlib.figure import Figure

from common import fit, rms_error, save

seen = torch.linspace(0, 1, 256)[:, None]
model = fit("square_root.mod", seen, seen.sqrt(), steps=2000)

x = torch.linspace(0, 3, 1000)[:, None]
for name, part in (("0 to 1", x[x <= 1, None]), ("1 to 3", x[x > 1, None])):
    print(f"error from {name}: {rms_error(model(part), part.sqrt()):.4f}")

figure = Figure(figsize=(9, 3.4), layout="constrained")
values, errors = figure.subplots(1, 2)
values.plot(x, x.sqrt(), color="silver", linewidth=5, label="√x")
values.plot(x, model(x), label="network")
errors.semilogy(x, (model(x) - x.sqrt()).abs())
for panel, title in ((values, "Output"), (errors, "Absolute error")):
    panel.axvspan(0, 1, color="tab:green", alpha=0.1, linewidth=0, label="trained here")
    panel.set(title=title, xlabel="x")
values.legend(frameon=False, loc="lower right")
save(figure, "square_root.png")
