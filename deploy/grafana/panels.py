"""The few kinds of panel that Stoker's dashboards have, made with Grafana's Foundation SDK."""

from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.builders import stat as stats
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models

Panel = stats.Panel | timeseries.Panel | bargauge.Panel

SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
# The colours of the web page's timeline, and of states.
COLOURS = {
    **dict.fromkeys(["training", "used", "succeeded", "warm", "ready"], "green"),
    **dict.fromkeys(["overhead", "allocated", "pull", "pulled"], "blue"),
    **dict.fromkeys(["boot", "booted", "booting"], "orange"),
    **dict.fromkeys(["idle", "failed", "quarantined"], "red"),
    "queue": "yellow",
    "start": "purple",
}


def query(expression: str, legend: str, index: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(chr(65 + index))


def thresholds(first: str, *steps: tuple[float, str]) -> dashboard.ThresholdsConfig:
    rest = [models.Threshold(value=value, color=colour) for value, colour in steps]
    config = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE)
    return config.steps([models.Threshold(value=None, color=first), *rest])


def last() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def stat(
    title: str,
    meaning: str,
    unit: str,
    expression: str,
    colours: dashboard.ThresholdsConfig | None = None,
) -> Panel:
    """One figure, at the end of the time range. Four fill a line."""
    panel = stats.Panel().title(title).description(meaning).unit(unit).datasource(SOURCE)
    panel.with_target(query(expression, title).instant()).reduce_options(last()).no_value("-")
    panel.graph_mode(kinds.BigValueGraphMode.NONE).thresholds(colours or thresholds("text"))
    return panel.span(6).height(4)


def graph(
    title: str,
    meaning: str,
    unit: str,
    queries: Mapping[str, str],
    *,
    stacked: bool = False,
    bars: bool = False,
) -> Panel:
    """Curves over time, by their legends. With `bars`, each covers one `$__interval`."""
    panel = timeseries.Panel().title(title).description(meaning).unit(unit).datasource(SOURCE)
    for index, (legend, expression) in enumerate(queries.items()):
        panel.with_target(query(expression, legend, index).range())
    if stacked or bars:
        panel.stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL)).fill_opacity(40)
    if bars:
        # An increase needs a few scrapes in each bar.
        panel.draw_style(kinds.GraphDrawStyle.BARS).fill_opacity(80)
        panel.interval("5m").max_data_points(48)
    for name, colour in COLOURS.items() if stacked or bars else []:
        fixed = {"mode": "fixed", "fixedColor": colour}
        panel.override_by_name(name, [models.DynamicConfigValue(id_val="color", value=fixed)])
    legend_options = common.VizLegendOptions().show_legend(True)
    panel.legend(legend_options.placement(kinds.LegendPlacement.BOTTOM))
    panel.tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
    return panel.min(0).span(12).height(8)


def ranking(
    title: str,
    meaning: str,
    unit: str,
    legend: str,
    expression: str,
    colours: dashboard.ThresholdsConfig | None = None,
) -> Panel:
    """A bar for each series, largest first. A share is drawn against its whole."""
    panel = bargauge.Panel().title(title).description(meaning).unit(unit).datasource(SOURCE)
    panel.with_target(query(f"sort_desc({expression})", legend).instant()).reduce_options(last())
    panel.orientation(kinds.VizOrientation.HORIZONTAL).display_mode(kinds.BarGaugeDisplayMode.BASIC)
    # Without a display name, Grafana leaves a lone bar unnamed.
    panel.display_name("${__series.name}").thresholds(colours or thresholds("blue"))
    if unit == "percentunit":
        panel.max(1)
    return panel.min(0).span(12).height(8)


def variable(label: str, metric: str) -> dashboard.QueryVariable:
    choices = dashboard.QueryVariable(label).label(label.title()).datasource(SOURCE)
    choices.query(f"label_values({metric}, {label})").multi(True).include_all(True).all_value(".*")
    choices.current(models.VariableOption(text="All", value="$__all"))
    choices.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    return choices.sort(models.VariableSort.ALPHABETICAL_ASC)


def board(name: str, since: str, rows: Mapping[str, Sequence[Panel]]) -> models.Dashboard:
    page = dashboard.Dashboard(f"Stoker / {name}").uid(f"stoker-{name.lower()}").tags(["stoker"])
    page.time(f"now-{since}", "now").refresh("1m").tooltip(models.DashboardCursorSync.CROSSHAIR)
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    page.with_variable(source).with_variable(variable("pool", "stoker_nodes"))
    page.with_variable(variable("project", "stoker_month_spend"))
    others = dashboard.DashboardLink("Stoker").type(models.DashboardLinkType.DASHBOARDS)
    page.link(others.tags(["stoker"]).include_vars(True))
    for title, panels in rows.items():
        page.with_row(dashboard.Row(title))
        for panel in panels:
            page.with_panel(panel)
    built = page.build()
    for number, panel_model in enumerate(built.panels or [], 1):
        panel_model.id_val = number
    return built
