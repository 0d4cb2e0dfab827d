//! What workers ask about Python environments: what to do, and layers going in and out.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use futures::FutureExt;
use serde::Deserialize;
use stoker_common::api::{Refusal, RefusalCode};
use stoker_common::config::Pool;
use stoker_common::environment::{Built, Contents, Layer};
use stoker_common::protocol::{Claim, PACKAGES_DIR, PackageStep};
use stoker_common::{Cause, Digest, Environment, Job, JobSpec, Reason, printable};
use stoker_planner::Input;
use tokio::time::timeout;

use super::extract::{Body, Parameters};
use super::worker::{Caller, gone, parse};
use super::{Answer, App, Shared, files, to_its_end};
use crate::clients::push::PushError;
use crate::storage::packages::{environment_folder, layer_path};
use crate::util::messages::root_cause;

/// Masking a shorter value would garble the log, and a longer one is a file of certificates.
const HIDDEN_LENGTHS: RangeInclusive<usize> = 8..=4096;
/// The most packages whose versions a job's record has.
const MAX_VERSIONS: usize = 2000;

pub(super) fn routes() -> Router<Arc<Shared>> {
    Router::new()
        .route("/{attempt}/layers", post(list))
        .route("/{attempt}/layer", post(get))
        .route("/{attempt}/put-layer", post(put))
        .route("/{attempt}/publish", post(publish))
}

/// What the worker that claims a job is to do about its environment. The inner error ends the attempt.
pub(super) async fn step(
    app: &Shared,
    (job, spec): (&Job, &JobSpec),
    Claim { arch, .. }: Claim,
) -> Result<Result<Option<PackageStep>, Cause>, Refusal> {
    let Some((environment, pool)) = job.packages.as_ref().zip(app.config.pools.get(&job.pool))
    else {
        return Ok(Ok(None));
    };
    let catalog = app.admission.catalogs.of(pool);
    let folder = catalog.folder.as_ref().map(|root| environment_folder(root, environment.builder));
    let misconfigured = |why: String| Ok(Err(Reason::Configuration.because(why)));
    match arch {
        None => {
            return misconfigured(
                "its `stoker-worker` is too old for `packages`; upgrade it".into(),
            );
        }
        Some(arch) if arch != pool.arch && folder.is_none() => {
            return misconfigured(format!(
                "its node is {arch}; set `pools.{}.arch: {arch}`",
                job.pool
            ));
        }
        Some(_) => {}
    }
    if job.environment_image_in(pool).is_some() {
        return Ok(Ok(Some(PackageStep::Use(Path::new("/").join(PACKAGES_DIR)))));
    }
    let built = catalog.get(&environment.key, environment.builder).await?;
    Ok(Ok(Some(match (built, spec.packages.as_ref().and_then(|it| it.manifest())) {
        // An earlier attempt has published it, and jobs may be running in it.
        (Some(built), _) if job.is_builder() => {
            app.engine.ask(Some(Input::Built(built.environment().into())), |_| ()).await?;
            return Ok(Err(Reason::Completed.because("built its packages")));
        }
        (None, Some(manifest)) if job.is_builder() => {
            let is_image_pinned = pool.uses_images() && job.image_digest.is_some();
            PackageStep::Build { manifest, folder, is_image_pinned, hidden: hidden(spec) }
        }
        (Some(_), _) => folder.map_or(PackageStep::Unpack, PackageStep::Use),
        (None, _) => {
            let why =
                format!("environment {} has been removed; retry the job", environment.builder);
            return Ok(Err(Reason::PackagesFailed.because(why)));
        }
    })))
}

/// What may be secret in a builder's spec: its variables, and the passwords in its URLs.
fn hidden(spec: &JobSpec) -> Vec<String> {
    let urls = spec.packages.iter().flat_map(|it| &it.0).flat_map(|it| it.split("://").skip(1));
    let passwords = urls.filter_map(|it| it.split_once('@')?.0.rsplit(':').next());
    let all = spec.env.values().map(String::as_str).chain(passwords.filter(|it| !it.contains('/')));
    all.filter(|it| HIDDEN_LENGTHS.contains(&it.len())).map(str::to_owned).collect()
}

#[derive(Deserialize)]
struct Named {
    digest: Digest,
    size: Option<u64>,
}

/// These two are asked before the claim too, by a worker that only unpacks.
async fn list(State(app): App, caller: Caller) -> Answer<Json<Vec<Digest>>> {
    let Environment { key, builder, .. } =
        *caller.live_job(&app).await?.packages.ok_or_else(gone)?;
    let built = app.admission.catalogs.remote.get(&key, builder).await?;
    let built = built.ok_or_else(|| RefusalCode::NotFound.because("it has been removed"))?;
    Ok(Json(built.contents.layers.into_iter().map(|it| it.digest).collect()))
}

async fn get(
    State(app): App,
    caller: Caller,
    Parameters(layer): Parameters<Named>,
) -> Answer<Response> {
    let path = layer_path(&caller.live_job(&app).await?.scope(), &layer.digest);
    let missing = || RefusalCode::NotFound.because("the layer is not in storage");
    Ok(files::respond(app.files.download(&path).await?.ok_or_else(missing)?))
}

async fn put(
    State(app): App,
    caller: Caller,
    Parameters(Named { digest, size }): Parameters<Named>,
    body: axum::body::Body,
) -> Answer<Json<()>> {
    let path = layer_path(&builder(&app, &caller).await?.0.scope(), &digest);
    let storing =
        async move { app.files.put_layer(&path, (body.into_data_stream(), size), &digest).await };
    Ok(Json(to_its_end(storing).await?))
}

async fn publish(State(app): App, caller: Caller, Body(body): Body) -> Answer<Json<()>> {
    let (job, Environment { key, builder, .. }, pool) = builder(&app, &caller).await?;
    // A package's own build script can forge this, and it ends up in terminals and events.
    let mut contents: Contents = parse(&body)?;
    let tamed =
        |(name, version): (&String, &String)| (printable(name, 100), printable(version, 100));
    contents.versions = contents.versions.iter().take(MAX_VERSIONS).map(tamed).collect();
    let publishing = async move {
        // The worker waits for twice this.
        let limit = app.config.attempts.output_timeout;
        let pushed = timeout(limit.to_std(), push(&app, &job, &pool, &contents.layers)).await;
        let late = |_| Err(format!("`attempts.output_timeout` ({limit}) has passed").into());
        let (image, warning) = match pushed.unwrap_or_else(late) {
            Ok(image) => (image, None),
            Err(error) => {
                let why = printable(&root_cause(&*error), 300);
                let warning = format!("cannot push it to `storage.packages_repository`: {why}");
                tracing::warn!(job = %builder, "{warning}; jobs will unpack it from storage");
                (None, Some(warning))
            }
        };
        let (now, scope, project) = (SystemTime::now().into(), job.scope(), job.project);
        let built = Built {
            key,
            builder,
            project,
            scope,
            built_at: now,
            used_at: now,
            contents,
            image,
            warning,
        };
        app.admission.catalogs.of(&pool).put(&built).await?;
        Ok(app.engine.ask(Some(Input::Built(built.environment().into())), |_| ()).await?)
    };
    Ok(Json(to_its_end(publishing).await?))
}

/// The caller's job, if it is a builder, with what it builds and its pool.
async fn builder(app: &Shared, caller: &Caller) -> Result<(Job, Environment, Pool), Refusal> {
    let (_, job) = caller.job(app, None).await?;
    let environment = job.packages.clone().filter(|_| job.is_builder()).ok_or_else(gone)?;
    let pool = app.config.pools.get(&job.pool).cloned().ok_or_else(gone)?;
    Ok((job, *environment, pool))
}

/// Gives the image that has the layers, if there is a repository and an image to put them on.
async fn push(
    app: &Shared,
    job: &Job,
    pool: &Pool,
    layers: &[Layer],
) -> Result<Option<String>, PushError> {
    let base = job.base_image().filter(|_| pool.uses_images());
    let Some((base, repository)) = base.zip(app.config.storage.packages_repository.as_ref()) else {
        return Ok(None);
    };
    let open = |layer: &Layer| {
        let path = layer_path(&job.scope(), &layer.digest);
        async move {
            let download = app.files.download(&path).await.map_err(|it| it.detail)?;
            Ok(download.ok_or("a layer is not in storage")?.into_stream())
        }
        .boxed()
    };
    let target = format!("{repository}:{}", job.id);
    let digest =
        app.admission.registries.push_on_top((&base, pool.arch), (layers, open), &target).await?;
    Ok(Some(format!("{repository}@{digest}")))
}
