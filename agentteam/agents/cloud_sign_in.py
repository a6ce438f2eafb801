"""A script that asks a cloud's own library for the user's credentials, and prints them as JSON.

It is a process of its own because the libraries read only the process's environment, and a CLI's settings file can
add variables to that. It also keeps their slow imports and their logging out of agentteam.
"""

import json
import logging
import os
import sys
import warnings
from datetime import UTC, datetime
from typing import Any


def aws(profile: str = "") -> dict[str, Any]:
    from botocore import exceptions, session

    try:
        credentials = session.Session(profile=profile or None).get_credentials()
        if credentials is None:
            raise exceptions.NoCredentialsError
        keys = credentials.get_frozen_credentials()
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise ConnectionError(error) from None
    expiry = getattr(credentials, "_expiry_time", None)  # `aws configure export-credentials` reads it this way too
    return {
        "AccessKeyId": keys.access_key,
        "SecretAccessKey": keys.secret_key,
        "SessionToken": keys.token,
        "Expiration": expiry and expiry.isoformat(),
    }


def google() -> dict[str, Any]:
    from google import auth
    from google.auth import exceptions
    from google.auth.transport.requests import Request

    try:
        credentials, project = auth.default(["https://www.googleapis.com/auth/cloud-platform"])
        credentials.refresh(Request())  # type: ignore[no-untyped-call]
    except exceptions.GoogleAuthError as error:
        if error.retryable or isinstance(error, exceptions.TransportError):
            raise ConnectionError(error) from None
        raise PermissionError(*error.args[:1]) from None  # the other arguments repeat the server's whole reply
    return {
        "Token": credentials.token,
        "Expiration": credentials.expiry and credentials.expiry.replace(tzinfo=UTC).isoformat(),
        "Project": project or credentials.quota_project_id,
        "QuotaProject": credentials.quota_project_id,
    }


def azure() -> dict[str, Any]:
    from azure.identity import DefaultAzureCredential

    token = DefaultAzureCredential().get_token("https://cognitiveservices.azure.com/.default")
    return {"Token": token.token, "Expiration": datetime.fromtimestamp(token.expires_on, UTC).isoformat()}


if __name__ == "__main__":
    for name in [name for name, value in os.environ.items() if not value]:
        del os.environ[name]  # the CLIs take an empty variable as unset, but botocore would look for a profile ""
    logging.disable()
    warnings.simplefilter("ignore")
    try:
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    except Exception as error:
        print(" ".join(str(error).split())[:280], file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL if isinstance(error, ConnectionError) else 1)
