"""The `kubevirt-config` command."""

from typing import Any, BinaryIO

import click
import yaml

from deviceplugin.cli.options import BadInput, input_errors, node_options, output_option, settings_from
from deviceplugin.cli.output import finish_with, print_json
from deviceplugin.config import yaml_text
from deviceplugin.doctor import kubevirt
from deviceplugin.doctor.survey import survey


@click.command()
@click.option(
    "--for",
    "kind",
    type=click.Choice(["kubevirt", "hyperconverged"], case_sensitive=False),
    default="kubevirt",
    show_default=True,
    help="The kind of CR to print a patch for.",
)
@click.option("--check", "existing", type=click.File("rb"), help="Check this CR instead; - is standard input.")
@node_options
@output_option("yaml", "json")
def kubevirt_config(kind: str, existing: BinaryIO | None, output: str, **options: Any) -> None:
    """Print or check KubeVirt's permittedHostDevices for this node.

    The output is a merge patch for the CR. Its lists replace the CR's, so join those of different
    nodes first. With --check the exit status is 1 on a problem.
    """
    with input_errors():
        status = survey(settings_from(**options), use_nvml=True).status
    if existing:
        try:
            documents = yaml_text.documents(yaml_text.decode(existing.read(yaml_text.MAX_BYTES + 1)))
            results = kubevirt.check(status, [document.plain() for document in documents])
        except (yaml_text.YamlError, kubevirt.NotKubeVirtConfig) as error:
            raise BadInput(f"{existing.name}: {error}") from error
        finish_with(results, output)
    if not status.resources:
        raise click.ClickException("this node offers no device; deviceplugin doctor says why")
    patch = kubevirt.patch(status, hyperconverged=kind == "hyperconverged")
    for selector in kubevirt.repeated_selectors(status) if kind == "hyperconverged" else ():
        warning = f"Warning: a HyperConverged CR takes each selector once, and several resources have {selector!r}"
        click.echo(warning, err=True)
    if output == "json":
        print_json(patch)
    else:
        click.echo(yaml.safe_dump(patch, sort_keys=False), nl=False)
