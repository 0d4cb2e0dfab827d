//! The fake GitLab's merge requests, and the notes on them.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::Site;
use super::runner_api::{Request, reply};

pub(crate) const COMMENT_TOKEN: &str = "glpat-writes-comments";
/// The id of that token's user.
pub(crate) const BOT: u64 = 31;

impl Site {
    /// Number 4 is from the branch `topic`, and 5 from a fork's branch of that name.
    pub(super) fn merge_requests(&mut self, request: &Request, path: &[&str]) -> Response {
        if request.header("private-token") != COMMENT_TOKEN {
            return reply(401, &[]);
        }
        let query = |name: &str| request.query.get(name).map(String::as_str);
        let (number, rest) = match path {
            ["user"] => return Json(json!({"id": BOT})).into_response(),
            [_, _, _] => {
                let all = [(4, 7), (5, 8)]
                    .map(|(iid, from)| json!({"iid": iid, "source_project_id": from}));
                let is_its = query("source_branch").is_none_or(|it| it == "topic");
                return Json(&all[..if is_its { 2 } else { 0 }]).into_response();
            }
            [_, _, _, number, "notes", rest @ ..] => (number.parse().unwrap(), rest),
            _ => return reply(404, &[]),
        };
        let notes = self.notes.entry(number).or_default();
        match (request.method.as_str(), rest) {
            ("GET", []) => {
                let count =
                    |name, usual| query(name).map_or(usual, |it| it.parse::<usize>().unwrap());
                let (mut all, size) = (notes.clone(), count("per_page", 20).min(100));
                if query("sort") != Some("asc") {
                    all.reverse();
                }
                let page = all.into_iter().skip((count("page", 1) - 1) * size).take(size);
                Json(Value::from_iter(page)).into_response()
            }
            ("POST", []) => {
                let note = json!({"id": notes.len(), "author": {"id": BOT}, "body": request.json()["body"]});
                notes.push(note.clone());
                (StatusCode::CREATED, Json(note)).into_response()
            }
            ("PUT", [id]) => match notes.get_mut(id.parse::<usize>().unwrap()) {
                Some(note) if note["author"]["id"] == BOT => {
                    note["body"] = request.json()["body"].clone();
                    Json(note.clone()).into_response()
                }
                _ => reply(403, &[]),
            },
            _ => reply(405, &[]),
        }
    }
}
