import sys

import numpy as np
import PIL.Image
import torch
from parts import column, read_rows
from sklearn.neighbors import KNeighborsClassifier

from examples import diffusion


def test_the_average_draws_the_digits_that_it_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["diffusion.py", f"--out={tmp_path}", "--updates=600"])
    diffusion.main()
    rows = read_rows(tmp_path / "log")
    assert column(rows, "iteration") == [500, 600]
    assert "samples" in (tmp_path / "report.html").read_text()
    (picture,) = (tmp_path / "data/samples").glob("*.png")
    assert np.asarray(PIL.Image.open(picture)).std() > 50

    model, (digits, labels) = diffusion.Denoiser(), diffusion.load_data()
    model.load_state_dict(torch.load(tmp_path / "best.pt"))
    generator = torch.Generator().manual_seed(0)
    loss = diffusion.denoising_loss(model, digits[:200], labels[:200], generator)
    assert loss.item() == min(column(rows, "val/loss"))
    wanted = torch.arange(100) % 10
    judge = KNeighborsClassifier().fit(digits, labels)
    assert judge.score(diffusion.sample(model, wanted), wanted) > 0.8
