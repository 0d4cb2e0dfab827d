//! An authority of the test's own.

use std::process::Command;

use super::{Desk, run_with_input};

pub(crate) struct Authority(Desk);

impl Authority {
    pub(crate) fn new() -> Self {
        let authority = Self(Desk::new());
        authority.make("ca", "");
        authority
    }

    /// Of `ca.crt`, or of a `.crt` or `.key` that has been issued.
    pub(crate) fn path(&self, name: &str) -> String {
        self.0.path(name).display().to_string()
    }

    /// `hosts` is like `IP:127.0.0.1,DNS:stoker.test`. Gives the config's block for it.
    pub(crate) fn issue(&self, name: &str, hosts: &str) -> serde_json::Value {
        let signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE";
        self.make(name, &format!("{signed} -addext subjectAltName={hosts}"));
        let [certificate, key] = ["crt", "key"].map(|end| self.path(&format!("{name}.{end}")));
        serde_json::json!({"certificate": certificate, "key": key, "ca": self.path("ca.crt")})
    }

    /// Issues `copy` for the key of `name`, with an end that has passed.
    pub(crate) fn backdate(&self, name: &str, copy: &str) {
        let names = "-subj /CN=old -addext subjectAltName=DNS:old";
        self.openssl(&format!("req -new -key {name}.key {names} -out {copy}.csr"));
        let signed = "-copy_extensions copy -CA ca.crt -CAkey ca.key -days -1";
        self.openssl(&format!("x509 -req -in {copy}.csr {signed} -out {copy}.crt"));
    }

    fn make(&self, name: &str, more: &str) {
        self.openssl(&format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
             -keyout {name}.key -out {name}.crt {more}"
        ));
    }

    fn openssl(&self, words: &str) {
        let mut openssl = Command::new("openssl");
        run_with_input(openssl.args(words.split_whitespace()).current_dir(self.0.path("")), "")
            .succeeded();
    }
}

/// The name of an address's host in a certificate.
pub(crate) fn host_of(address: &str) -> String {
    format!("IP:{}", address.split(':').next().unwrap())
}
