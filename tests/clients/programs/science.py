"""torch_geometric, MONAI, Pyro, kornia, Captum, e3nn, torchinfo and gpytorch."""

import torch
from torch import nn


def descend(loss_of, parameters, steps=3):
    optimizer, losses = torch.optim.SGD(parameters, 0.05), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def case_torch_geometric(folder):
    from torch_geometric import nn as layers
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    graphs = [Data(torch.randn(n, 4), torch.randint(n, (2, 3 * n)), y=torch.tensor([n % 2])) for n in range(4, 12)]
    batch = next(iter(DataLoader(graphs, 8, num_workers=1)))
    convolutions = [
        layers.GCNConv(4, 8),
        layers.GATConv(8, 4, 2),
        layers.SAGEConv(8, 8),
        layers.GINConv(nn.Linear(8, 2)),
    ]

    def loss():
        x = batch.x
        for each in convolutions:
            x = each(x, batch.edge_index).tanh()
        return nn.functional.cross_entropy(layers.global_mean_pool(x, batch.batch), batch.y)

    return descend(loss, nn.ModuleList(convolutions).parameters())


def case_monai(folder):
    import monai
    from monai import transforms

    monai.utils.set_determinism(0)
    steps = [transforms.ScaleIntensity(), transforms.RandAffine(1, 0.3), transforms.Resize((16, 16, 8))]
    data = monai.data.Dataset(list(torch.rand(2, 1, 20, 18, 10)), transforms.Compose(steps))
    images = next(iter(monai.data.DataLoader(data, batch_size=2)))
    model, dice = (
        monai.networks.nets.UNet(3, 1, 1, (4, 8), (2,), num_res_units=1),
        monai.losses.DiceCELoss(sigmoid=True),
    )
    losses = descend(lambda: dice(model(images), (images > 0.5).float()), model.parameters())
    return losses, images.max(1).values, monai.inferers.sliding_window_inference(images, (8, 8, 8), 2, model)


def case_pyro(folder):
    import pyro
    import pyro.distributions as laws
    from pyro import infer

    def model(data):
        centre, spread = pyro.sample("centre", laws.Normal(0, 5)), pyro.sample("spread", laws.Gamma(2.0, 1.0))
        with pyro.plate("data", len(data)):
            pyro.sample("seen", laws.Normal(centre, spread), obs=data)

    data, guide = torch.randn(20) + 2, infer.autoguide.AutoMultivariateNormal(model)
    svi = infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), infer.Trace_ELBO())
    losses = [svi.step(data) / 100 for _ in range(10)]
    (chain := infer.MCMC(infer.NUTS(model), 3, 2, disable_progbar=True)).run(data)
    return losses, chain.get_samples(), infer.Predictive(model, guide=guide, num_samples=3)(data)["centre"]


def case_pyro_with_networks(folder):
    import pyro
    import pyro.distributions as laws
    from pyro import infer

    encoder, decoder = nn.Linear(3, 2), nn.Linear(2, 3)

    def model(data):
        pyro.module("decoder", decoder)
        with pyro.plate("data", len(data)):
            code = pyro.sample("code", laws.Normal(torch.zeros(2), 1).to_event(1))
            pyro.sample("seen", laws.Normal(decoder(code), 1).to_event(1), obs=data)

    def guide(data):
        pyro.module("encoder", encoder)
        with pyro.plate("data", len(data)):
            pyro.sample("code", laws.Normal(encoder(data), 1).to_event(1))

    data, svi = torch.randn(5, 3), infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), infer.Trace_ELBO())
    return [svi.step(data) for _ in range(3)], encoder.weight, decoder.weight


def case_kornia(folder):
    import kornia
    from kornia import augmentation

    images = torch.rand(2, 3, 24, 24, requires_grad=True)
    steps = (
        augmentation.RandomAffine(20, p=1),
        augmentation.ColorJiggle(0.2, 0.2, p=1),
        augmentation.RandomPerspective(p=1),
    )
    changed = kornia.filters.gaussian_blur2d(augmentation.AugmentationSequential(*steps)(images), 5, (1.0, 1.0))
    kornia.losses.ssim_loss(changed, images, 5).backward()
    return changed, images.grad, kornia.filters.sobel(kornia.color.rgb_to_hsv(images))


def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3))


def case_captum(folder):
    from captum import attr

    model, images = network(), torch.rand(2, 3, 8, 8, requires_grad=True)
    methods = [each(model) for each in (attr.IntegratedGradients, attr.DeepLift, attr.GuidedBackprop)]
    found = [each.attribute(images, target=1) for each in (*methods, attr.LayerGradCam(model, model[0]))]
    return found, attr.Occlusion(model).attribute(images, (3, 4, 4), 2, target=1)


def case_e3nn(folder):
    from e3nn import o3
    from e3nn.nn import Gate

    harmonics = o3.Irreps.spherical_harmonics(2)
    gate = Gate("2x0e", [torch.tanh], "2x0e", [torch.sigmoid], "1x1o + 1x2e")
    product, linear = (
        o3.FullyConnectedTensorProduct("2x0e + 1x1o", harmonics, gate.irreps_in),
        o3.Linear("2x0e", "1x0e"),
    )
    features, directions = torch.randn(6, 5), o3.spherical_harmonics(harmonics, torch.randn(6, 3), True)
    parameters = [*product.parameters(), *linear.parameters()]
    losses = descend(lambda: linear(gate(product(features, directions))[:, :2]).square().mean(), parameters)
    return losses, harmonics.D_from_matrix(o3.rand_matrix())


def case_torchinfo(folder):
    import torchinfo

    return str(torchinfo.summary(network(), (20000, 3, 8, 8), verbose=0))


def case_gpytorch(folder):
    import gpytorch

    class Process(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.MaternKernel()

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    x = torch.linspace(0, 1, 30)
    model = Process(x, y := (6 * x).sin() + 0.1 * torch.randn(30))
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    losses = descend(lambda: -evidence(model(x), y), model.parameters())
    prediction = model.likelihood(model.eval()(torch.rand(5)))
    return losses, prediction.mean, prediction.variance


def case_gpytorch_interpolation(folder):
    import gpytorch
    from gpytorch import kernels

    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    x = torch.rand(40, 1, dtype=torch.float64)
    model = Model(x, y := (6 * x[:, 0]).sin(), likelihood := gpytorch.likelihoods.GaussianLikelihood())
    model.kernel = kernels.ScaleKernel(kernels.GridInterpolationKernel(kernels.RBFKernel(), 16, 1))
    optimizer = torch.optim.Adam(model.double().parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        (-gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)(model(x), y)).backward()
        optimizer.step()
    prediction = model.eval()(torch.linspace(0.1, 0.9, 7, dtype=torch.float64))
    return prediction.mean, prediction.variance, list(model.parameters())


def case_torch_geometric_adjacency(folder):
    from torch_geometric import EdgeIndex, utils
    from torch_geometric import nn as layers

    edges, x, results = utils.coalesce(torch.randint(12, (2, 40))), torch.randn(12, 4, requires_grad=True), []
    index = EdgeIndex(edges, sparse_size=(12, 12), sort_order="row")
    for graph in utils.to_torch_csr_tensor(edges, size=12), utils.to_torch_coo_tensor(edges, size=12), index:
        for layer in layers.GCNConv(4, 3), layers.SAGEConv(4, 3), layers.GATConv(4, 3), layers.GINConv(torch.tanh):
            y = layer(x, graph)
            results += [y, *torch.autograd.grad(y.sin().sum(), x)]
    by_columns = index.flip(0).sort_by("row")[0]
    weights = torch.rand(12, 12)[by_columns[0], by_columns[1]]  # the order of a row's edges is not specified
    products = index @ x, index.matmul(x, reduce="mean"), by_columns.matmul(x, weights)
    joined = torch.cat([index, index[:, :5]], 1)
    return results, products, index.get_indptr(), type(joined).__name__, joined.as_tensor(), index.to_dense()
