"""Advice that takes effect at the node's next boot."""

import shlex

from deviceplugin.doctor.platform import Family, Host
from deviceplugin.doctor.result import Advice

_AT_NEXT_BOOT = "Then drain the node and reboot it."


def add_parameters(host: Host, parameters: str) -> Advice:
    """To the kernel command line. Never with the reboot, which would stop every VM."""
    if host.family is Family.RED_HAT and host.can_run("grubby"):
        return Advice(f"grubby --update-kernel=ALL --args={shlex.quote(parameters)}", _AT_NEXT_BOOT)
    place = (
        "the kernel arguments in the node's machine configuration" if host.is_immutable else "the kernel command line"
    )
    if host.family is Family.DEBIAN:
        place = "GRUB_CMDLINE_LINUX in /etc/default/grub, and run update-grub"
    return Advice(advice=f"Add {parameters} to {place}. {_AT_NEXT_BOOT}")


def enable_iommu(host: Host) -> Advice:
    firmware = "Enable VT-d, AMD-Vi or the SMMU in the firmware"
    if not host.intel:  # the others need no parameter
        return Advice(advice=f"{firmware}, and remove any parameter that turns it off. {_AT_NEXT_BOOT}")
    advice = add_parameters(host, "intel_iommu=on iommu=pt")
    return advice._replace(advice=f"{firmware} too. {advice.advice}")
