import subprocess


def make_certificate(folder, name="fleet", password=None):
    """Writes a self-signed NAME.crt for localhost, and NAME.key. Returns them as `http_options`."""
    protection = ["-passout", f"pass:{password}"] if password else ["-nodes"]
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=fleet "
        f"-addext subjectAltName=DNS:localhost -keyout {name}.key -out {name}.crt"
    )
    subprocess.run([*command.split(), *protection], cwd=folder, check=True, capture_output=True)
    return {"ssl_certfile": f"{folder}/{name}.crt", "ssl_keyfile": f"{folder}/{name}.key"}
