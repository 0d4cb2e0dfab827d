//! `token`.

use reqwest::Method;
use stoker_common::api::{NewToken, Token, TokenRequest, Tokens};
use stoker_common::document::{Document, Invalid};

use crate::args::{Format, Global, TokenAction};
use crate::client::Client;
use crate::render::{self, or_dash, say};

pub(super) async fn run(global: &Global, action: TokenAction) -> anyhow::Result<()> {
    let (client, format) = (Client::find(global)?, global.output);
    match action {
        TokenAction::Create { name, role, lifetime } => {
            let request =
                TokenRequest { name, role: role.into(), project: global.project.clone(), lifetime };
            let as_a_flag =
                |it: Invalid| Invalid { field: it.field.map(|field| format!("--{field}")), ..it };
            let request = request.finish().map_err(as_a_flag)?;
            let made: NewToken =
                client.json(client.request(Method::POST, "tokens").json(&request)).await?;
            say("Keep it as STOKER_TOKEN. It cannot be shown again.");
            render::result(format, &made, |made| made.secret.clone())?;
        }
        TokenAction::List => {
            let Tokens { mut tokens } = client.get("tokens").await?;
            tokens.retain(|token| global.project.is_none() || token.project == global.project);
            match format {
                Format::Json => tokens.iter().try_for_each(render::json)?,
                _ if tokens.is_empty() => {
                    say("There are no tokens but the admin's; `stoker token create` makes one.")
                }
                _ => render::print(render::listing(
                    ["NAME", "ROLE", "PROJECT", "MADE", "BY", "EXPIRES"],
                    tokens.iter().map(row),
                ))?,
            }
        }
        TokenAction::Revoke { name } => {
            let token: Token =
                client.json(client.request(Method::DELETE, &format!("tokens/{name}"))).await?;
            render::result(format, &token, |token| format!("{} is revoked", token.name))?;
        }
        TokenAction::Resume { names } => {
            for name in names {
                let request = client.request(Method::POST, &format!("tokens/{name}/resume"));
                let token: Token = client.json(request).await?;
                render::result(format, &token, |token| format!("{} is resumed", token.name))?;
            }
        }
    }
    Ok(())
}

fn row(token: &Token) -> [String; 6] {
    [
        token.name.to_string(),
        format!("{}{}", token.role, if token.suspended { " (suspended)" } else { "" }),
        token.project.as_ref().map_or("(all)".to_owned(), ToString::to_string),
        render::when(token.created_at),
        token.created_by.clone(),
        or_dash(token.expires_at.map(render::when)),
    ]
}
