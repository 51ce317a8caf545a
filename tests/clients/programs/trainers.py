"""Packages that run the training loop: Lightning, Keras, skorch, stable-baselines3 and Opacus."""

import os
import subprocess
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

os.environ["KERAS_BACKEND"] = "torch"


def table(count=32):
    features = np.random.default_rng(0).standard_normal((count, 6), dtype=np.float32)
    return features, (features.sum(1) > 0).astype(np.int64)


def lightning_job(folder, epochs, checkpoint=None, **options):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2))

        def training_step(self, batch):
            self.log("loss", loss := nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))
            return loss

        def validation_step(self, batch):
            self.log("right", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    lightning.seed_everything(0)
    model, data = Classifier(), TensorDataset(*map(torch.from_numpy, table()))
    options |= {"default_root_dir": folder, "enable_progress_bar": False, "gradient_clip_val": 1}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **options)
    trainer.fit(model, DataLoader(data, 8, shuffle=True), DataLoader(data, 8), ckpt_path=checkpoint)
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    return dict(model.state_dict()), dict(trainer.callback_metrics), trainer.global_step


def case_lightning_fits_and_resumes(folder):
    return lightning_job(folder, 2), lightning_job(folder, 4, folder / "last.ckpt", profiler="simple")


def case_lightning_ddp(folder):
    """Lightning starts the second process by running the script again."""
    (folder / "job.py").write_text(
        f"import sys; sys.path.append({sys.path[0]!r})\n"
        "from programs.trainers import lightning_job\n"
        f"lightning_job({str(folder)!r}, 2, devices=2, strategy='ddp')"
    )
    subprocess.run([sys.executable, folder / "job.py"], check=True, timeout=300)
    return dict(torch.load(folder / "last.ckpt")["state_dict"])


def case_keras(folder):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    front = [layers.Input((6,)), layers.Reshape((6, 1)), layers.Conv1D(4, 3), layers.BatchNormalization()]
    model = keras.Sequential([*front, layers.LSTM(5), layers.Dropout(0.1), layers.Dense(2, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(*table(), batch_size=8, epochs=2, verbose=0).history
    model.save(folder / "model.keras")
    return history, keras.saving.load_model(folder / "model.keras").predict(table()[0], verbose=0)


def case_skorch(folder):
    import skorch

    layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2), nn.Softmax(1))
    net = skorch.NeuralNetClassifier(layers, max_epochs=3, batch_size=8, lr=0.1, verbose=0).fit(*table())
    return net.history[:, "train_loss"], net.predict_proba(table()[0])


def case_stable_baselines3(folder):
    from stable_baselines3 import PPO, SAC

    results = []
    for kind, task, options in (PPO, "CartPole-v1", {"n_steps": 64}), (SAC, "Pendulum-v1", {"learning_starts": 120}):
        kind("MlpPolicy", task, seed=0, batch_size=32, **options).learn(128).save(folder / "agent")
        results.append(next(kind.load(folder / "agent").policy.parameters()))
    return results


def case_keras_vectorized_map(folder):
    import keras

    return keras.ops.vectorized_map(lambda x: keras.ops.outer(x, x) / keras.ops.sum(x), torch.rand(3, 2))


def case_tensordict(folder):
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule

    data = TensorDict({"x": torch.randn(6, 3), "inner": {"y": torch.arange(6)}}, [6])
    models = [nn.Linear(3, 2) for _ in range(4)]
    parameters = TensorDict.from_modules(*models)

    def call(parameters, data):
        with parameters.to_module(models[0]):
            return TensorDictModule(models[0], ["x"], ["z"])(data)

    mapped = torch.vmap(call, (0, None))(parameters, data)
    mapped["z"].square().sum().backward()
    data.memmap(folder / "data")
    again = torch.cat([TensorDict.load_memmap(folder / "data")[data["inner", "y"] > 2], data[:1]]).reshape(2, 2)
    return mapped.to_dict(), parameters.grad.to_dict(), again.to_dict(), list(mapped.batch_size)


def privately_trained(activation):
    import opacus

    model, data = (
        nn.Sequential(nn.Linear(6, 8), activation, nn.Linear(8, 2)),
        TensorDataset(*map(torch.from_numpy, table())),
    )
    parts = {"module": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "data_loader": DataLoader(data, 8)}
    model, optimizer, loader = opacus.PrivacyEngine().make_private(**parts, noise_multiplier=1, max_grad_norm=1)
    for features, labels in loader:
        optimizer.zero_grad(set_to_none=False)
        nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
    return list(model.parameters())


def case_opacus(folder):
    return privately_trained(nn.ReLU())


def case_opacus_with_any_layer(folder):
    return privately_trained(nn.PReLU())
