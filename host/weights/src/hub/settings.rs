//! The variables that the hub's own clients read, with the meanings that they have there.

use std::path::PathBuf;
use std::{env, fs};

use trainer_core::{Error, Result};

/// The first of these that is set.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_on(names: &[&str]) -> bool {
    variable(names).is_some_and(|flag| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase()))
}

/// `~` and `$NAME` are expanded, since a `.env` file or a Dockerfile leaves them as they are.
fn path_variable(names: &[&str]) -> Option<PathBuf> {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let path = variable(names)?;
    Some(
        shellexpand::full_with_context_no_errors(&path, home, |it| env::var(it).ok())
            .as_ref()
            .into(),
    )
}

pub fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

pub fn endpoint() -> String {
    let endpoint = variable(&["HF_ENDPOINT"]);
    endpoint.as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').to_owned()
}

fn home() -> Option<PathBuf> {
    let caches =
        || path_variable(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path_variable(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

pub fn cache() -> Result<PathBuf> {
    let cache = path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]);
    let cache = cache.or_else(|| Some(home()?.join("hub")));
    cache.ok_or_else(|| Error::new("there is no home folder for the hub's cache; set HF_HOME"))
}

pub fn token() -> Option<String> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }
    let saved = || {
        let path = path_variable(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")));
        fs::read_to_string(path?).ok()
    };
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(saved)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}
