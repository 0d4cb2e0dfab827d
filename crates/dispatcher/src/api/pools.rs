//! Reading pools, and pausing, resuming, draining and checking them and their nodes.

use axum::extract::State;
use axum::{Extension, Json};
use stoker_common::api::{Control, NodeState, PoolStatus, Pools, RefusalCode};
use stoker_common::document::nearest;
use stoker_common::is_made_of;
use stoker_planner::Input;

use super::access::Who;
use super::extract::Id;
use super::{Answer, App, Shared};

/// What a control is aimed at.
#[derive(Clone, Copy)]
pub(super) enum Resource {
    Pool,
    Node,
}

pub(super) async fn list(State(app): App, Extension(caller): Who) -> Answer<Json<Pools>> {
    let mut pools = app.engine.ask(None, |view| view.planner.pools()).await?;
    if caller.own_project().is_some() {
        // The image may be another project's.
        pools.iter_mut().flat_map(|pool| &mut pool.nodes).for_each(|node| node.pulling = None);
    }
    Ok(Json(Pools { pools }))
}

/// Answers with the pool, as the control has left it.
pub(super) async fn control(
    resource: Resource,
    control: Control,
    State(app): App,
    Id(Name(name)): Id<Name>,
) -> Answer<Json<PoolStatus>> {
    let pool = find(&app, resource, &name).await?;
    if control == Control::Check && !pool.has_check {
        let message =
            format!("{} has no check; give it one with `check: {{image: IMAGE}}`", pool.name);
        return Err(RefusalCode::Conflict.because(message).into());
    }
    let input = match resource {
        Resource::Pool => Input::ControlPool(pool.name.clone(), control),
        Resource::Node => {
            let node = pool.nodes.iter().find(|node| node.name == name);
            let is_out_of_reach = |state| match state {
                NodeState::Foreign => true,
                NodeState::Requested | NodeState::Terminating => control != Control::Drain,
                _ => false,
            };
            if let Some(node) = node.filter(|node| is_out_of_reach(node.state)) {
                let why = node.message.as_deref().unwrap_or_default();
                let message = format!("cannot {control} {name}, which {why}");
                return Err(RefusalCode::Conflict.because(message).into());
            }
            Input::ControlNode(name.clone(), control)
        }
    };
    let pools = app.engine.ask(Some(input), |view| view.planner.pools()).await?;
    Ok(Json(pools.into_iter().find(|after| after.name == pool.name).unwrap_or(pool)))
}

/// The pool with that name, or the one that is in charge of the node with that name.
async fn find(app: &Shared, resource: Resource, name: &str) -> Answer<PoolStatus> {
    let pools = app.engine.ask(None, |view| view.planner.pools()).await?;
    let mut known = Vec::new();
    for pool in &pools {
        match resource {
            Resource::Pool => known.push((pool.name.as_str(), pool, false)),
            Resource::Node => known.extend(
                (pool.nodes.iter())
                    .map(|it| (it.name.as_str(), pool, it.state == NodeState::Foreign)),
            ),
        }
    }
    known.sort_by_key(|&(.., is_foreign)| is_foreign);
    let found = known.iter().find(|(known, ..)| *known == name);
    found.map(|&(_, pool, _)| pool.clone()).ok_or_else(|| {
        let guess = nearest(name, known.iter().map(|&(known, ..)| known));
        let hint =
            guess.map_or("`stoker pools` lists them".into(), |it| format!("did you mean `{it}`?"));
        let noun = if matches!(resource, Resource::Pool) { "pool" } else { "node" };
        RefusalCode::NotFound.because(format!("there is no {noun} `{name}`; {hint}")).into()
    })
}

/// A pool's, node's or announcement's name, which is then safe to repeat in a message.
pub(super) struct Name(pub(super) String);

impl std::str::FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match is_made_of(text, "-._") && text.len() <= 253 {
            true => Ok(Self(text.to_owned())),
            false => {
                Err("nothing has such a name; names are letters, digits, `-`, `.` and `_`".into())
            }
        }
    }
}
