//! Weights on the Hugging Face hub, through the cache and the variables that its own clients use.
//! Those clients are not used here, since their reads have no deadline that measures progress.

use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use trainer_base::limits::{TRIES, Time};
use trainer_base::watch::blocking;
use trainer_core::{Error, Result, bail, ensure};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

/// Between two tries.
const PAUSE: Duration = Duration::from_millis(300);
const UNFINISHED: &str = ".trainer-download-";
const DEFAULT_FILE: &str = "model.safetensors";

/// `hf:OWNER/NAME[@REVISION][/FILE]`.
#[derive(Debug, PartialEq)]
pub struct HubFile {
    repository: String,
    revision: String,
    file: String,
}

/// What the hub says of a file.
struct Listing {
    commit: String,
    /// The SHA-256 of a large file.
    etag: String,
}

impl HubFile {
    pub const SCHEME: &str = "hf:";

    /// `name` is what follows the scheme.
    pub fn parse(name: &str) -> Result<Self> {
        let parts: Vec<_> = name.trim_start_matches("//").splitn(3, '/').collect();
        let (owner, rest) = (parts[0], parts.get(1).copied().unwrap_or_default());
        let (model, revision) = rest.split_once('@').unwrap_or((rest, "main"));
        let file = parts.get(2).copied().unwrap_or(DEFAULT_FILE);
        let is_named = [owner, model, revision].into_iter().chain(file.split('/')).all(is_plain);
        ensure!(is_named, "write it as hf:OWNER/NAME, then @REVISION and /FILE if they are needed");
        Ok(Self {
            repository: format!("{owner}/{model}"),
            revision: revision.into(),
            file: file.into(),
        })
    }

    /// Its place in the cache. The hub is asked only for what the cache lacks.
    pub fn fetch(&self, io: Time) -> Result<PathBuf> {
        let folder = cache()?.join(format!("models--{}", self.repository.replace('/', "--")));
        if let Some(path) =
            blocking(format!("reading {}", folder.display()), io, || self.cached(&folder))
        {
            return Ok(path);
        }
        let is_set = |flag: String| ["1", "on", "yes", "true"].contains(&&*flag.to_lowercase());
        let is_offline = variable(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).is_some_and(is_set);
        ensure!(!is_offline, "it is not in {}, and HF_HUB_OFFLINE is set", folder.display());

        let attempt = || self.fetch_into(&folder, io);
        (1..TRIES).fold(attempt(), |fetched, _| {
            fetched.or_else(|_| {
                std::thread::sleep(PAUSE);
                attempt()
            })
        })
    }

    fn fetch_into(&self, folder: &Path, io: Time) -> Result<PathBuf> {
        let Listing { commit, etag } = self.list(io)?;
        let blob = folder.join("blobs").join(&etag);
        self.download(&blob, &etag, io)?;
        let path = folder.join("snapshots").join(&commit).join(&self.file);
        blocking(format!("writing {}", path.display()), io, || {
            self.link(folder, &path, &commit, &etag)
        })
        .map_err(|error| Error::from(error).at(folder.display()))?;
        Ok(path)
    }

    fn cached(&self, folder: &Path) -> Option<PathBuf> {
        let commit = fs::read_to_string(folder.join("refs").join(&self.revision));
        let commit = commit.as_deref().unwrap_or(&self.revision).trim();
        Some(folder.join("snapshots").join(commit).join(&self.file)).filter(|path| path.is_file())
    }

    /// The answer to the first request has the hub's headers, and a redirect's target does not.
    fn list(&self, io: Time) -> Result<Listing> {
        let mut url = self.url();
        for _ in 0..TRIES {
            let response = request(&url, false, io)?;
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            if let Some(moved) = header("location").filter(|place| place.starts_with('/'))
                && header("x-linked-etag").is_none()
            {
                url = format!("{}{moved}", endpoint());
                continue;
            }
            let etag = header("x-linked-etag").or(header("etag"));
            let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            return match header("x-repo-commit").zip(etag) {
                Some((commit, etag)) if is_plain(commit) && is_plain(etag) => {
                    Ok(Listing { commit: commit.into(), etag: etag.into() })
                }
                _ => bail!("{url} does not answer as the hub does"),
            };
        }
        bail!("{url} keeps moving")
    }

    fn download(&self, blob: &Path, etag: &str, io: Time) -> Result<()> {
        let (url, folder) = (self.url(), blob.parent().unwrap_or(blob));
        let at_blob = |error: io::Error| Error::from(error).at(blob.display());
        let activity = format!("downloading {url}");
        let mut file = blocking(&*activity, io, || begin_download(folder)).map_err(at_blob)?;
        tracing::info!("{activity}");
        let mut body = request(&url, true, io)?.into_body().into_reader();
        let (mut hash, mut piece) = (Sha256::new(), vec![0; 1 << 20]);
        loop {
            let read = blocking(&*activity, io, || body.read(&mut piece));
            let count @ 1.. = read.map_err(|error| Error::from(error).at(&url))? else { break };
            hash.update(&piece[..count]);
            blocking(&*activity, io, || file.write_all(&piece[..count])).map_err(at_blob)?;
        }
        let hash = format!("{:x}", hash.finalize());
        ensure!(
            etag.len() != hash.len() || etag == hash,
            "{url}: what came does not have its SHA-256"
        );
        let keep = || {
            file.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
            file.as_file().sync_all()?;
            Ok(file.persist(blob).map(drop)?)
        };
        blocking(&*activity, io, keep).map_err(at_blob)
    }

    fn link(&self, folder: &Path, path: &Path, commit: &str, etag: &str) -> io::Result<()> {
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        let up = "../".repeat(1 + self.file.split('/').count());
        match std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ if commit == self.revision => return Ok(()),
            _ => fs::create_dir_all(folder.join("refs"))?,
        }
        fs::write(folder.join("refs").join(&self.revision), commit)
    }

    fn url(&self) -> String {
        format!("{}/{}/resolve/{}/{}", endpoint(), self.repository, self.revision, self.file)
    }
}

/// Also removes what killed processes left. A live one holds the lock on its file.
fn begin_download(folder: &Path) -> io::Result<NamedTempFile> {
    fs::create_dir_all(folder)?;
    for entry in fs::read_dir(folder)?.flatten() {
        let is_unfinished = entry.file_name().to_string_lossy().starts_with(UNFINISHED);
        if is_unfinished && fs::File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
            _ = fs::remove_file(entry.path());
        }
    }
    let file = NamedTempFile::with_prefix_in(UNFINISHED, folder)?;
    // A file system without locks is no reason to refuse a download.
    _ = file.as_file().try_lock();
    Ok(file)
}

/// Names become parts of paths and of addresses.
fn is_plain(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}

/// The token goes to the hub alone: it is dropped at any redirect to another host.
fn request(url: &str, wants_body: bool, io: Time) -> Result<Response<Body>> {
    let agent: Agent = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
        .max_redirects(if wants_body { 10 } else { 0 })
        .http_status_as_error(false)
        .user_agent(concat!("trainer/", env!("CARGO_PKG_VERSION")))
        .build()
        .into();
    let response = blocking(format!("waiting for {url}"), io, || {
        let request = if wants_body { agent.get(url) } else { agent.head(url) };
        token()
            .iter()
            .fold(request, |it, token| it.header("authorization", format!("Bearer {token}")))
            .call()
    });
    let response = response.map_err(|error| Error::from(error).at(url))?;
    match response.status().as_u16() {
        ..=399 => Ok(response),
        401 | 403 => bail!(
            "{url} is refused; check the name, and set HF_TOKEN if the model is private or gated"
        ),
        404 => {
            bail!("{url} does not exist; check the name, or add /FILE if the weights have another")
        }
        _ => bail!("{url} answers {}", response.status()),
    }
}

/// The first of these that is set.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

fn path_variable(names: &[&str]) -> Option<PathBuf> {
    let path = variable(names)?;
    Some(
        path.strip_prefix("~/")
            .and_then(|rest| Some(env::home_dir()?.join(rest)))
            .unwrap_or(path.into()),
    )
}

fn endpoint() -> String {
    let endpoint = variable(&["HF_ENDPOINT"]);
    endpoint.as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').to_owned()
}

fn home() -> Option<PathBuf> {
    let caches =
        || path_variable(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
    path_variable(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

fn cache() -> Result<PathBuf> {
    let cache = path_variable(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]);
    let cache = cache.or_else(|| Some(home()?.join("hub")));
    cache.ok_or_else(|| Error::new("there is no home folder for the hub's cache; set HF_HOME"))
}

fn token() -> Option<String> {
    let saved = || {
        let path = path_variable(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token")));
        fs::read_to_string(path?).ok()
    };
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(saved)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}
