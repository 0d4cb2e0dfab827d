//! Making, reading and comparing secrets.

use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use secrecy::{ExposeSecret, SecretString};
use stoker_common::config::SecretSource;
use stoker_common::document::Invalid;

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

/// Reads the secret that the config's `field` points to.
pub(crate) fn reveal(field: &str, source: &SecretSource) -> Result<SecretString, Invalid> {
    let text = match source {
        SecretSource::File(path) => std::fs::read_to_string(path)
            .map_err(|error| format!("cannot read {}: {error}", path.display())),
        SecretSource::Env(name) => {
            std::env::var(name).map_err(|_| format!("the variable {name} is not set"))
        }
    };
    text.map(|text| text.trim().into()).map_err(|message| Invalid::new(field, message))
}

/// It compares keyed hashes, in constant time.
pub(crate) fn is_the_secret(guess: &str, secret: &SecretString) -> bool {
    let key = hmac::Key::new(hmac::HMAC_SHA256, &random::<32>());
    let tag = hmac::sign(&key, secret.expose_secret().as_bytes());
    hmac::verify(&key, guess.as_bytes(), tag.as_ref()).is_ok()
}
