//! All that is done with the encryption key: sealing payloads, fingerprinting specs, and making
//! attempt tokens and links.

use ring::{aead, hmac};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use stoker_common::document::Invalid;
use stoker_common::{AttemptId, JobSpec};

use super::Meta;
use crate::util::secrets::random;

/// One key for each use, all derived from the operator's. The labels are part of the stored format.
pub(crate) struct Vault {
    payloads: aead::LessSafeKey,
    fingerprints: hmac::Key,
    tokens: hmac::Key,
    pub(crate) links: hmac::Key,
    /// Tells this key from another, and gives nothing away.
    pub(crate) check: String,
}

impl Vault {
    pub(crate) fn new(key: &SecretString) -> Result<Self, Invalid> {
        let fix = "must be 64 hex digits; make one with `openssl rand -hex 32`";
        let malformed = || Invalid::new("encryption_key", fix);
        let key = hex::decode(key.expose_secret()).ok().filter(|key| key.len() == 32);
        let key = key.ok_or_else(malformed)?;
        let derive =
            |label: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), label.as_bytes());
        let payloads = aead::UnboundKey::new(&aead::CHACHA20_POLY1305, derive("payloads").as_ref())
            .map_err(|_| malformed())?;
        Ok(Self {
            payloads: aead::LessSafeKey::new(payloads),
            fingerprints: hmac::Key::new(hmac::HMAC_SHA256, derive("fingerprints").as_ref()),
            tokens: hmac::Key::new(hmac::HMAC_SHA256, derive("attempt tokens").as_ref()),
            links: hmac::Key::new(hmac::HMAC_SHA256, derive("links").as_ref()),
            check: hex::encode(derive("check")),
        })
    }

    /// Starts a new store's header, or makes sure that an old store was written with this key.
    pub(crate) fn verify_key(&self, stored: Option<Meta>) -> Result<Meta, Invalid> {
        match stored {
            None => Ok(Meta {
                instance: hex::encode(random::<6>()),
                key_check: self.check.clone(),
                ..Meta::default()
            }),
            Some(meta) if meta.key_check == self.check => Ok(meta),
            Some(_) => Err(Invalid::new(
                "encryption_key",
                "is not the key that this data folder was written with; give that one, which \
                 unless a config named it is the folder's `encryption-key`",
            )),
        }
    }

    /// Encrypts a record, bound to its `id` so that it cannot be moved to another's.
    pub(crate) fn seal(&self, id: impl ToString, record: &impl Serialize) -> Vec<u8> {
        self.encrypt(&id.to_string(), json(record))
    }

    pub(crate) fn open<T: DeserializeOwned>(
        &self,
        id: impl ToString,
        sealed: Vec<u8>,
    ) -> Option<T> {
        serde_json::from_slice(&self.decrypt(&id.to_string(), sealed)?).ok()
    }

    pub(crate) fn encrypt(&self, id: &str, mut bytes: Vec<u8>) -> Vec<u8> {
        let nonce = random::<{ aead::NONCE_LEN }>();
        let unique = aead::Nonce::assume_unique_for_key(nonce);
        self.payloads
            .seal_in_place_append_tag(unique, aead::Aad::from(id), &mut bytes)
            .expect("a record is far below the cipher's limit");
        [&nonce[..], &bytes].concat()
    }

    pub(crate) fn decrypt(&self, id: &str, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk_mut()?;
        let nonce = aead::Nonce::assume_unique_for_key(*nonce);
        Some(self.payloads.open_in_place(nonce, aead::Aad::from(id), rest).ok()?.to_vec())
    }

    /// Equal for equal specs. It is keyed, so that a short secret in `env` cannot be guessed from
    /// it.
    pub(crate) fn fingerprint(&self, spec: &JobSpec) -> String {
        // The same files are the same job, whichever commit they are from.
        let spec = JobSpec { revision: None, ..spec.clone() };
        hex::encode(hmac::sign(&self.fingerprints, &json(&spec)))
    }

    /// Tells one token from another, and gives nothing away.
    pub(crate) fn mark(&self, token: &SecretString) -> String {
        hex::encode(hmac::sign(&self.fingerprints, token.expose_secret().as_bytes()))
    }

    /// Derived rather than stored, so that starting an attempt again gives the same token.
    pub(crate) fn token(&self, attempt: AttemptId) -> SecretString {
        hex::encode(hmac::sign(&self.tokens, attempt.to_string().as_bytes())).into()
    }

    pub(crate) fn is_token_of(&self, attempt: AttemptId, token: &str) -> bool {
        hex::decode(token).is_ok_and(|tag| {
            hmac::verify(&self.tokens, attempt.to_string().as_bytes(), &tag).is_ok()
        })
    }
}

fn json(record: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(record).expect("a record has only text keys")
}

#[cfg(test)]
mod tests {
    use stoker_common::document::read;

    use stoker_common::JobId;

    use super::*;

    fn vault(digit: &str) -> Vault {
        Vault::new(&digit.repeat(64).into()).unwrap()
    }

    fn spec() -> JobSpec {
        read(b"{model: ppo, command: train, env: {TOKEN: hunter2}, memory: 1Gi, key: k}").unwrap()
    }

    #[test]
    fn a_payload_opens_only_for_its_own_job_and_key() {
        let (id, other) = (JobId::from_bits(1), JobId::from_bits(2));
        let sealed = vault("a").seal(id, &spec());
        assert_eq!(vault("a").open(id, sealed.clone()), Some(spec()));
        assert_eq!(
            (
                vault("a").open::<JobSpec>(other, sealed.clone()),
                vault("b").open::<JobSpec>(id, sealed)
            ),
            (None, None)
        );
    }

    #[test]
    fn a_token_is_good_for_one_attempt() {
        let [first, second] = [1, 2].map(|number| AttemptId::new(JobId::from_bits(1), number));
        let token = vault("a").token(first);
        assert!(vault("a").is_token_of(first, token.expose_secret()));
        assert!(
            !vault("a").is_token_of(second, token.expose_secret())
                && !vault("a").is_token_of(first, "")
        );
    }

    /// If this changes, every stored key conflicts with the very job that it was made for.
    #[test]
    fn fingerprints_are_the_same_in_every_release() {
        assert_eq!(
            vault("a").fingerprint(&spec()),
            "57fdb38a0821e50fe90b6fa3db3bdb412960919fa662119422e7e81d7fc99f18"
        );
    }
}
