//! Weights on the Hugging Face hub, through the cache and the variables that its own clients use.
//! Those clients are not used here, since their reads have no deadline that measures progress.

mod download;
mod request;
mod settings;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use trainer_base::Limits;
use trainer_base::limits::TRIES;
use trainer_base::watch::blocking;
use trainer_core::{Error, Result, bail, ensure};

use self::download::Download;
use self::request::{Want, request};
use self::settings::{cache, endpoint, is_offline};
use crate::pretrained::shards::{INDEX, WEIGHTS, shard_names};

/// Between two tries.
const PAUSE: Duration = Duration::from_millis(300);

/// `hf:OWNER/NAME[@REVISION][/FILE]`.
#[derive(Clone, Debug, PartialEq)]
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
    /// Of a large file.
    size: Option<u64>,
}

impl HubFile {
    pub const SCHEME: &str = "hf:";

    /// `name` is what follows the scheme.
    pub fn parse(name: &str) -> Result<Self> {
        Self::parse_or(name, WEIGHTS)
    }

    /// Likewise, with the file that is meant if none is named.
    pub fn parse_or(name: &str, usual: &str) -> Result<Self> {
        let parts: Vec<_> = name.trim_start_matches("//").split('/').collect();
        let (owner, rest) = (parts[0], parts.get(1).copied().unwrap_or_default());
        let (model, revision) = rest.split_once('@').unwrap_or((rest, "main"));
        // Only these revisions have slashes as they are. Any other writes `%2F`.
        let (more, file) = match (revision, parts.get(2..).unwrap_or_default()) {
            ("refs", rest @ ["pr" | "convert", _, ..]) => rest.split_at(2),
            (_, file) => (&[][..], file),
        };
        let revision = [&[revision], more].concat().join("/").replace("%2F", "/");
        let file = if file.is_empty() { usual.into() } else { file.join("/") };
        let is_named =
            [owner, model, &revision, &file].iter().all(|it| it.split('/').all(is_plain));
        ensure!(is_named, "write it as hf:OWNER/NAME, then @REVISION and /FILE if they are needed");
        Ok(Self { repository: format!("{owner}/{model}"), revision, file })
    }

    /// Its place in the cache. The hub is asked only for what the cache lacks. A model with no
    /// `model.safetensors` may have an index, whose shards are then fetched too.
    pub fn fetch(&self, limits: &Limits) -> Result<PathBuf> {
        let folder = self.folder()?;
        let index = (self.file == WEIGHTS).then(|| Self { file: INDEX.into(), ..self.clone() });
        let cached = |file: &Self| {
            blocking(format!("reading {}", folder.display()), limits.io, || file.cached(&folder))
        };
        let path = match cached(self).or_else(|| cached(index.as_ref()?)) {
            Some(path) => path,
            None => match (self.fetch_into(&folder, limits)?, &index) {
                (None, Some(index)) => index.fetch_into(&folder, limits)?,
                (fetched, _) => fetched,
            }
            .ok_or_else(|| self.absent())?,
        };
        // At the index's own commit, in case the branch has moved.
        let snapshot = path.strip_prefix(folder.join("snapshots")).unwrap_or(&path);
        for name in shard_names(&path, limits.io).unwrap_or_default() {
            ensure!(is_plain(&name), "its shard {name:?} has an unusual name");
            let shard = snapshot.with_file_name(name).to_string_lossy().into_owned();
            let (commit, file) = shard.split_once('/').unwrap_or_default();
            let shard = Self { revision: commit.into(), file: file.into(), ..self.clone() };
            if cached(&shard).is_none() {
                shard.fetch_into(&folder, limits)?.ok_or_else(|| shard.absent())?;
            }
        }
        Ok(path)
    }

    /// The file `name` beside this one, at the commit that the cache has, unless the hub lacks it.
    /// That is remembered as the hub's clients do, so that no later start asks again.
    pub fn fetch_sibling(&self, name: &str, limits: &Limits) -> Result<Option<PathBuf>> {
        let folder = self.folder()?;
        let on_disk = |find: &dyn Fn() -> Option<PathBuf>| {
            blocking(format!("reading {}", folder.display()), limits.io, find)
        };
        let file = Path::new(&self.file).with_file_name(name).to_string_lossy().into_owned();
        let revision =
            blocking(format!("reading {}", folder.display()), limits.io, || self.commit(&folder));
        let absence = folder.join(".no_exist").join(&revision).join(&file);
        let is_pinned = revision != self.revision;
        let sibling = Self { file, revision, ..self.clone() };
        let cached = on_disk(&|| sibling.cached(&folder));
        if cached.is_some()
            || is_offline()
            || on_disk(&|| absence.exists().then(PathBuf::new)).is_some()
        {
            return Ok(cached);
        }
        let fetched = sibling.fetch_into(&folder, limits)?;
        if fetched.is_none() && is_pinned {
            let note = || {
                fs::create_dir_all(absence.with_file_name(""))
                    .and_then(|()| fs::write(&absence, ""))
            };
            _ = blocking(format!("writing {}", absence.display()), limits.io, note);
        }
        Ok(fetched)
    }

    /// `OWNER/NAME`.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    fn folder(&self) -> Result<PathBuf> {
        Ok(cache()?.join(format!("models--{}", self.repository.replace('/', "--"))))
    }

    /// What the cache takes the revision for, or else the revision.
    fn commit(&self, folder: &Path) -> String {
        let commit = fs::read_to_string(folder.join("refs").join(&self.revision));
        commit.as_deref().unwrap_or(&self.revision).trim().into()
    }

    fn absent(&self) -> Error {
        let advice = "check the name, or add /FILE if the file has another";
        Error::new(format!("{} does not exist; {advice}", self.url()))
    }

    /// `None` if the hub lacks it.
    fn fetch_into(&self, folder: &Path, limits: &Limits) -> Result<Option<PathBuf>> {
        ensure!(!is_offline(), "it is not in {}, and HF_HUB_OFFLINE is set", folder.display());

        let listing = retrying(|| self.list(limits).map_err(|it| (it, false)))?;
        let Some(Listing { commit, etag, size }) = listing else { return Ok(None) };
        self.download(&folder.join("blobs").join(&etag), &etag, size, limits)?;
        let path = folder.join("snapshots").join(&commit).join(&self.file);
        blocking(format!("writing {}", path.display()), limits.io, || {
            self.link(folder, &path, &commit, &etag)
        })
        .map_err(|error| Error::from(error).at(folder.display()))?;
        Ok(Some(path))
    }

    fn cached(&self, folder: &Path) -> Option<PathBuf> {
        Some(folder.join("snapshots").join(self.commit(folder)).join(&self.file))
            .filter(|path| path.is_file())
    }

    /// The answer to the first request has the hub's headers, and a redirect's target does not.
    fn list(&self, limits: &Limits) -> Result<Option<Listing>> {
        let mut url = self.url();
        for _ in 0..TRIES {
            let response = request(&url, Want::Headers, limits)?;
            if response.status() == 404 {
                return Ok(None);
            }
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
                    let size = header("x-linked-size").and_then(|it| it.parse().ok());
                    Ok(Some(Listing { commit: commit.into(), etag: etag.into(), size }))
                }
                _ => bail!("{url} does not answer as the hub does"),
            };
        }
        bail!("{url} redirects too many times")
    }

    fn download(&self, blob: &Path, etag: &str, size: Option<u64>, limits: &Limits) -> Result<()> {
        let url = self.url();
        let mut download = Download::open(&url, blob, etag, limits)?;
        tracing::info!("downloading {url}");
        let mut furthest = download.length;
        retrying(|| {
            download.resume(size).map_err(|error| {
                let is_further = download.length > furthest;
                furthest = furthest.max(download.length);
                (error, is_further)
            })
        })
    }

    fn link(&self, folder: &Path, path: &Path, commit: &str, etag: &str) -> io::Result<()> {
        fs::create_dir_all(path.parent().unwrap_or(folder))?;
        let up = "../".repeat(1 + self.file.split('/').count());
        match std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ if commit == self.revision => return Ok(()),
            _ => {}
        }
        let reference = folder.join("refs").join(&self.revision);
        fs::create_dir_all(reference.parent().unwrap_or(folder))?;
        fs::write(reference, commit)
    }

    fn url(&self) -> String {
        let revision = self.revision.replace('/', "%2F");
        format!("{}/{}/resolve/{revision}/{}", endpoint(), self.repository, self.file)
    }
}

/// Tries up to [`TRIES`] times. `attempt` gives with its error whether it has got further than
/// ever before, and such a try is not counted. An error with a key says that a limit is used up.
fn retrying<T>(mut attempt: impl FnMut() -> Result<T, (Error, bool)>) -> Result<T> {
    let mut tries = 0;
    loop {
        let (error, is_further) = match attempt() {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        tries += usize::from(!is_further);
        if tries == TRIES || error.key.is_some() {
            return Err(error);
        }
        std::thread::sleep(PAUSE);
    }
}

/// Names become parts of paths and of addresses.
fn is_plain(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_allowed)
}
