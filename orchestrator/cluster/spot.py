"""Passes a cloud's notice that this spot machine is about to go on to Ray, so that a run takes a checkpoint.

python -m orchestrator.cluster.spot RAY_ADDRESS METADATA_URL runs on each spot node of cluster.yaml, and speaks AWS's
protocol. Nothing starts it unasked.
"""

import subprocess
import sys
import time

import requests

from orchestrator.ray_compat.core import drain_command

_POLL_SECONDS = 3
_NOTICE_SECONDS = 120


def has_notice(metadata: str) -> bool:
    with requests.Session() as session:
        session.trust_env = False  # the address is the machine's own, never a proxy's
        try:
            lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
            token = session.put(f"{metadata}/latest/api/token", headers=lifetime, timeout=2).text
            headers = {"X-aws-ec2-metadata-token": token}
            reply = session.get(f"{metadata}/latest/meta-data/spot/instance-action", headers=headers, timeout=2)
        except requests.RequestException:
            return False
    return bool(reply.status_code == 200)


def main(address: str, metadata: str, node: str | None = None) -> None:
    while not has_notice(metadata):
        time.sleep(_POLL_SECONDS)
    subprocess.run(drain_command(address, _NOTICE_SECONDS, node), check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
