//! `cost`.

use reqwest::Method;
use stoker_common::api::{Allowance, Costs, DIMENSIONS, Spend, Spending};

use crate::args::{Billing, Format};
use crate::client::Client;
use crate::render::{self, or_dash, say};

const COLUMNS: [&str; 15] = [
    "day",
    "project",
    "pool",
    "training_hours",
    "training_cost",
    "overhead_hours",
    "overhead_cost",
    "boot_hours",
    "boot_cost",
    "idle_hours",
    "idle_cost",
    "total_cost",
    "currency",
    "build_hours",
    "build_cost",
];

pub(super) async fn run(client: &Client, billing: &Billing, format: Format) -> anyhow::Result<()> {
    let request = client.in_project(Method::GET, "cost").query(&[("by", billing.by.join(","))]);
    let request = request.query(&[("since", billing.since), ("until", billing.until)]);
    let costs: Costs = client.json(request).await?;
    match format {
        Format::Json => costs.lines.iter().try_for_each(render::json)?,
        Format::Csv => render::csv(COLUMNS, costs.lines.iter().map(record))?,
        Format::Text | Format::Markdown => {
            let Costs { since, until, lines, budgets } = &costs;
            let Some(Spending { currency, .. }) = lines.first() else {
                say(format_args!("nothing was spent from {since} to {until}"));
                return Ok(());
            };
            say(format_args!("From {since} to {until}, in {currency} and hours of a node."));
            render::print(table(lines, &billing.by))?;
            for (project, Allowance { monthly_budget, spent }) in budgets {
                let state = if spent >= monthly_budget { ", and starts no more jobs" } else { "" };
                say(format_args!(
                    "{project} has spent {spent:.2} of its {monthly_budget} for this month{state}."
                ));
            }
        }
    }
    Ok(())
}

fn names(line: &Spending) -> [Option<String>; 3] {
    let Spending { day, project, pool, .. } = line;
    [
        day.and_then(render::text),
        project.as_ref().and_then(render::text),
        pool.as_ref().and_then(render::text),
    ]
}

fn record(line: &Spending) -> [String; 15] {
    let [parts @ .., build] = line.spend.parts();
    let numbers = parts.into_iter().flatten().chain([line.total_cost]);
    let (names, number) = (names(line).map(Option::unwrap_or_default), |it| format!("{it:.6}"));
    let cells = names.into_iter().chain(numbers.map(number)).chain([line.currency.clone()]);
    let mut cells = cells.chain(build.map(number));
    std::array::from_fn(|_| cells.next().unwrap_or_default())
}

fn table(lines: &[Spending], by: &[String]) -> String {
    let shown = |cells: [String; 3]| {
        let pairs = DIMENSIONS.into_iter().zip(cells);
        pairs
            .filter(|(name, _)| by.iter().any(|it| it == name))
            .map(|(_, cell)| cell)
            .collect::<Vec<_>>()
    };
    let amounts = |spend: &Spend| {
        let part = |[hours, cost]: [f64; 2]| {
            or_dash((hours > 0.0).then(|| format!("{cost:.2} ({hours:.2}h)")))
        };
        [spend.parts().map(part).to_vec(), vec![format!("{:.2}", spend.total_cost())]].concat()
    };
    let titles = ["TRAINING", "OVERHEAD", "BOOT", "IDLE", "BUILD", "TOTAL"].map(str::to_owned);
    let mut rows = vec![[shown(DIMENSIONS.map(str::to_uppercase)), titles.to_vec()].concat()];
    let mut sum = Spend::default();
    for line in lines {
        let names = names(line).map(|name| name.unwrap_or("(shared)".to_owned()));
        rows.push([shown(names), amounts(&line.spend)].concat());
        sum += line.spend;
    }
    let mut label = shown(Default::default());
    label.iter_mut().take(1).for_each(|cell| *cell = "total".to_owned());
    rows.push([label, amounts(&sum)].concat());
    render::table(rows)
}
