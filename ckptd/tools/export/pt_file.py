"""A `torch.save` file. Only torch can write one, so the client does the work."""

from ckptd.tools.export.output import Output
from ckptd.tools.export.request import Request


def write_pt(request: Request, output: Output) -> None:
    output.claim_files([output.target.name])
    from ckptd_client.convert.to_torch import save_pt  # loads torch

    with open(output.draft / output.target.name, "xb") as file:
        save_pt(request, file)
    output.publish_files([output.target.name])
