//! libpq's `sslmode`s on rustls.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::files::in_home;
use super::url::Parameters;

pub(super) struct Tls {
    /// The driver's modes to try, in order.
    pub(super) attempts: &'static [SslMode],
    pub(super) connector: MakeRustlsConnect,
}

impl Tls {
    pub(super) fn new(parameters: &Parameters) -> Result<Self> {
        let get = |name: &str| parameters.get(name).map(String::as_str);
        let file = |name: &str, default: &str| {
            let given = get(name).map(PathBuf::from);
            given.or_else(|| in_home(default).filter(|file| file.exists()))
        };
        let system = get("sslrootcert") == Some("system");
        let root_file = file("sslrootcert", ".postgresql/root.crt").filter(|_| !system);
        let mode = get("sslmode").unwrap_or(if system { "verify-full" } else { "prefer" });
        let attempts: &[_] = match mode {
            "disable" => &[SslMode::Disable],
            "allow" => &[SslMode::Disable, SslMode::Require],
            "prefer" => &[SslMode::Prefer, SslMode::Disable],
            "require" | "verify-ca" | "verify-full" => &[SslMode::Require],
            _ => {
                return plan_err!(
                    "sslmode is '{mode}', but must be disable, allow, prefer, require, \
                     verify-ca or verify-full"
                );
            }
        };
        // Anyone can get a certificate from a public authority, so only its name proves anything.
        let roots = match (mode, root_file) {
            ("require" | "verify-ca" | "verify-full", Some(file)) => Some(certificates(&file)?),
            ("verify-full", None) => Some(rustls_native_certs::load_native_certs().certs),
            _ if system => return plan_err!("sslrootcert=system needs sslmode=verify-full"),
            ("verify-ca", None) => return plan_err!("sslmode=verify-ca needs an sslrootcert file"),
            _ => None,
        };

        // Deprecated for its lack of post-quantum key exchange, but the one that object_store uses.
        #[allow(deprecated)]
        let provider = Arc::new(crypto::ring::default_provider());
        let verifier = Verifier {
            checks_key: roots.is_some() || get("channel_binding") == Some("require"),
            checks_name: mode == "verify-full",
            roots: roots.map(Roots::new),
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|cause| plan_datafusion_err!("cannot set up TLS: {cause}"))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let config = match file("sslcert", ".postgresql/postgresql.crt") {
            Some(certificate) if mode != "disable" => {
                let Some(key_file) = file("sslkey", ".postgresql/postgresql.key") else {
                    return plan_err!("the certificate {} needs an sslkey", certificate.display());
                };
                let key = PrivateKeyDer::from_pem_file(&key_file)
                    .map_err(|_| unusable(&key_file, "expected an unencrypted PEM private key"))?;
                builder
                    .with_client_auth_cert(certificates(&certificate)?, key)
                    .map_err(|cause| unusable(&certificate, cause))?
            }
            _ => builder.with_no_client_auth(),
        };
        Ok(Self { attempts, connector: MakeRustlsConnect::new(config) })
    }
}

fn unusable(file: &Path, cause: impl Display) -> DataFusionError {
    plan_datafusion_err!("cannot use {} for TLS: {cause}", file.display())
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> =
        CertificateDer::pem_file_iter(file).and_then(Iterator::collect).map_err(|cause| unusable(file, cause))?;
    if certificates.is_empty() {
        return Err(unusable(file, "it holds no PEM certificate"));
    }
    Ok(certificates)
}

#[derive(Debug)]
struct Roots {
    certificates: Vec<CertificateDer<'static>>,
    store: RootCertStore,
}

impl Roots {
    fn new(certificates: Vec<CertificateDer<'static>>) -> Self {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(certificates.iter().cloned());
        Self { certificates, store }
    }
}

#[derive(Debug)]
struct Verifier {
    roots: Option<Roots>,
    checks_name: bool,
    /// Whether the server must hold its certificate's key. Where any certificate is accepted that
    /// proves nothing, and checking would turn away X.509 v1 certificates, which rustls cannot parse.
    checks_key: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            let (store, algorithms) = (&roots.store, self.algorithms.all);
            match verify_server_cert_signed_by_trust_anchor(&parsed, store, intermediates, now, algorithms) {
                // A self-signed certificate is usually marked as an authority. rustls objects to
                // that, after it has checked the dates, even if this very one is trusted.
                Err(Error::InvalidCertificate(CertificateError::Other(_)))
                    if roots.certificates.iter().any(|root| root == certificate) => {}
                verdict => verdict?,
            }
            if self.checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if !self.checks_key {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if !self.checks_key {
            return Ok(HandshakeSignatureValid::assertion());
        }
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
