//! The rules of a pool's provider, limits and warming.

use super::check::check_url;
use super::{ExecutorKind, Pool, Provider, ProviderKind};
use crate::Duration;
use crate::document::{Invalid, ensure};
use crate::spec::check_image;
use crate::text::is_made_of;

pub(super) fn check(pool: &Pool) -> Result<(), Invalid> {
    let scales = pool.provider.r#type.scales();
    check_provider(&pool.provider).map_err(|it| it.under("provider"))?;
    ensure(
        !scales || pool.max.is_some(),
        "max",
        "is missing; give the most nodes that this pool may pay for at once",
    )?;
    ensure(
        !scales || !pool.selector.is_empty() || pool.executor != ExecutorKind::Kubernetes,
        "selector",
        "is missing; give the labels that this pool's nodes come up with",
    )?;
    let max = pool.max.unwrap_or(u32::MAX);
    ensure(pool.min <= max, "min", "is more than `max`; lower it")?;
    ensure(pool.boot_timeout > Duration::ZERO, "boot_timeout", "must be more than zero")?;
    ensure((0.0..=1000.0).contains(&pool.wait_worth), "wait_worth", "must be 0 to 1000")?;
    ensure(pool.max_boot_failures > 0, "max_boot_failures", "must be at least 1")?;
    let is_billable = pool.price.is_none_or(|price| price.increment > Duration::ZERO);
    ensure(is_billable, "price.increment", "must be more than zero; `1s` is by the second")?;

    for (index, window) in pool.warm.iter().enumerate() {
        let field = |name| format!("warm[{index}].{name}");
        ensure(window.r#for > Duration::ZERO, &field("for"), "must be more than zero")?;
        ensure(window.nodes > 0, &field("nodes"), "must be at least 1")?;
        ensure(window.nodes <= max, &field("nodes"), "is more than the pool's `max`; lower it")?;
    }
    for (index, image) in pool.images.iter().flatten().enumerate() {
        check_image(&format!("images[{index}]"), image)?;
    }
    for (field, hook) in pool.hooks() {
        check_image(&format!("{field}.image"), &hook.image)?;
        let timeout = format!("{field}.timeout");
        ensure(hook.timeout > Duration::ZERO, &timeout, "must be more than zero")?;
    }
    Ok(())
}

fn check_provider(provider: &Provider) -> Result<(), Invalid> {
    use ProviderKind::{Autoscaler, Command, Scaleway};

    let is_program = |words: &Option<Vec<String>>| words.as_ref().map(|words| !words.is_empty());
    let is_text = |text: &Option<String>| text.as_ref().map(|text| !text.trim().is_empty());
    // Each field's type, whether it is given and not empty, and an example if it is required.
    let fields = [
        ("region", Scaleway, is_text(&provider.region), Some("fr-par")),
        ("cluster_id", Scaleway, is_text(&provider.cluster_id), Some("THE-CLUSTER-UUID")),
        ("pool", Scaleway, is_text(&provider.pool), None),
        ("secret_key", Scaleway, provider.secret_key.as_ref().map(|_| true), None),
        ("key_expires_at", Scaleway, provider.key_expires_at.map(|_| true), None),
        ("url", Scaleway, is_text(&provider.url), None),
        ("image", Autoscaler, is_text(&provider.image), None),
        ("priority_class", Autoscaler, is_text(&provider.priority_class), None),
        ("grow", Command, is_program(&provider.grow), Some("[./nodes.sh, grow]")),
        ("release", Command, is_program(&provider.release), Some("[./nodes.sh, release]")),
        ("list", Command, is_program(&provider.list), Some("[./nodes.sh, list]")),
        ("timeout", Command, provider.timeout.map(|timeout| timeout > Duration::ZERO), None),
    ];
    for (name, kind, given, example) in fields {
        let message = match (kind == provider.r#type, given, example) {
            (false, Some(_), _) => format!("applies only to `type: {kind}`; remove it"),
            (true, None | Some(false), Some(example)) => {
                format!("is missing; write it like `{name}: {example}`")
            }
            (true, Some(false), None) => "is empty; give it a value, or remove it".to_owned(),
            _ => continue,
        };
        return Err(Invalid::new(name, message));
    }

    // Both go into a URL's path.
    let is_plain = |text| is_made_of(text, "-");
    let is_region = (provider.region.as_deref())
        .is_none_or(|region| is_plain(region) && !region.ends_with(|c: char| c.is_ascii_digit()));
    ensure(is_region, "region", "write it like `fr-par`, with no zone number")?;
    let is_id = provider.cluster().is_none_or(|id| id.len() == 36 && is_plain(id));
    ensure(is_id, "cluster_id", "is not a UUID; `scw k8s cluster list` shows it")?;
    provider.url.iter().try_for_each(|url| check_url("url", url))?;
    provider.image.iter().try_for_each(|image| check_image("image", image))
}
