"""A certificate for localhost, and clients that trust it."""

import ssl

import attrs
import trustme


@attrs.frozen
class Certificate:
    authority: str
    certfile: str
    keyfile: str

    @property
    def options(self):
        return {"ssl_certfile": self.certfile, "ssl_keyfile": self.keyfile}

    def client(self, *protocols):
        context = ssl.create_default_context(cafile=self.authority)
        if protocols:
            context.set_alpn_protocols(protocols)
        return context


def issue_certificate(folder):
    certificate = Certificate(*(str(folder / f"{name}.pem") for name in ("ca", "cert", "key")))
    authority = trustme.CA()
    issued = authority.issue_cert("localhost", "127.0.0.1")
    authority.cert_pem.write_to_path(certificate.authority)
    issued.cert_chain_pems[0].write_to_path(certificate.certfile)
    issued.private_key_pem.write_to_path(certificate.keyfile)
    return certificate
