"""A `torch.save` file. Only torch can write one, so the client does the work."""

from ckptd.export.output import Output
from ckptd.export.request import Request


def write_pt(request: Request, output: Output) -> None:
    output.claim_files([output.target.name])
    from ckptd_client.exporting import save_pt  # loads torch

    with open(output.draft / output.target.name, "xb") as file:
        save_pt(request, file)
    output.publish_files([output.target.name])
