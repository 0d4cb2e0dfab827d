//! Links that open the web page, read-only, until they expire. Nothing is stored for one: its token
//! is what it opens and when it expires, signed.

use std::time::SystemTime;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use ring::hmac;
use stoker_common::api::{Link, Refusal, RefusalCode};
use stoker_common::config::Config;
use stoker_common::{JobId, Timestamp};

use crate::vault::Vault;

const PREFIX: &str = "view.";
const EVERYTHING: &str = "all";

/// A link to one job or sweep, or with none to the pools and every job.
pub(crate) fn make(config: &Config, vault: &Vault, job: Option<JobId>) -> Option<Link> {
    let expires = (Timestamp::from(SystemTime::now()) + config.link_lifetime?).millis() / 1000;
    let scope = job.map_or(EVERYTHING.to_owned(), |id| id.to_string());
    let claim = format!("{PREFIX}{scope}.{expires}");
    let signature = BASE64.encode(hmac::sign(&vault.links, claim.as_bytes()));
    let base = config.public_url.as_deref().unwrap_or_default().trim_end_matches('/');
    // A fragment is sent to no server, and so is in no proxy's log.
    Some(Link {
        url: format!("{base}/ui/#{claim}.{signature}"),
        expires_at: Timestamp::from_millis(expires * 1000),
    })
}

pub(crate) fn is_a_link_s(token: &str) -> bool {
    token.starts_with(PREFIX)
}

/// What a link's token opens.
pub(crate) fn open(config: &Config, vault: &Vault, token: &str) -> Result<Option<JobId>, Refusal> {
    let read = || {
        let (claim, signature) = token.rsplit_once('.')?;
        hmac::verify(&vault.links, claim.as_bytes(), &BASE64.decode(signature).ok()?).ok()?;
        let (scope, expires) = claim.strip_prefix(PREFIX)?.split_once('.')?;
        let job = if scope == EVERYTHING { None } else { Some(scope.parse().ok()?) };
        Some((job, Timestamp::from_millis(expires.parse::<u64>().ok()? * 1000)))
    };
    let refuse = |why: &str| {
        RefusalCode::Unauthorized.because(format!("this link {why}; `stoker link` makes a new one"))
    };
    let (job, expires) = read().ok_or_else(|| refuse("is damaged, or is another dispatcher's"))?;
    let now = Timestamp::from(SystemTime::now());
    // So a shorter `link_lifetime` applies to the links that are out already.
    match config.link_lifetime.is_some_and(|lifetime| now < expires && expires <= now + lifetime) {
        true => Ok(job),
        false => Err(refuse("has expired")),
    }
}
